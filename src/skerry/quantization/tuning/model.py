"""Tuning a whole model, with one block in memory at a time."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from skerry.errors import SkerryError
from skerry.layers.decoder import Decoder
from skerry.layers.rebuilding import with_weights
from skerry.quantization.tuning.block import BlockTuner, Pieces, Tuned
from skerry.quantization.tuning.journal import Journal
from skerry.quantization.tuning.samples import Sample, embedded
from skerry.weights import Weight

STEPS = 32  # for each block
_RETRIES = 5


def tune(
    decoder: Decoder,
    rounded: Mapping[Weight, Weight],
    sequences: Sequence[Sequence[int]],
    held_out: Sequence[Sequence[int]],
    keep: Callable[[Weight, np.ndarray], Weight],
    folder: Path,
    devices: Sequence[str] = ("cpu",),
    threads: int = 1,
    steps: int = STEPS,
    seed: int = 0,
    advance: Callable[[int], None] = lambda amount: None,
) -> dict[Weight, Weight]:
    """`rounded`, with `keep(source weight, uint8 [all its rows, row bytes])` for each weight that was improved.

    The rows are in the rounded weight's own format. `folder` is where a killed run resumes from: it then calls `keep`
    again for the finished blocks. The folder must exist and serve only this `rounded`, and the caller removes it.
    `advance` is given `steps` for each block in all.
    """
    if not any(sequences) or not any(held_out):
        raise SkerryError("Tuning needs text to learn from and text to hold out. Give a longer calibration text.")
    training = [list(map(int, tokens)) for tokens in sequences if len(tokens)]
    texts = training + [list(map(int, tokens)) for tokens in held_out if len(tokens)]
    formats = [(weight.name, weight.format.name) for weight in rounded.values()]
    recipe = hashlib.sha256(repr((texts, len(training), sorted(formats), steps, seed)).encode()).hexdigest()
    journal = Journal(folder, recipe, decoder.weights)
    result = {**rounded, **{weight: keep(weight, rows) for weight, rows in journal.tuned_rows()}}
    advance(journal.blocks * steps)
    pieces, places = Pieces(), [torch.device(device) for device in devices]

    def tune_block(index: int) -> Tuned:
        nonlocal pieces
        for _ in range(_RETRIES):
            tuner = BlockTuner(decoder.blocks[index], rounded, places, pieces)
            try:
                return tuner.tune(
                    journal.samples[: len(training)],
                    journal.samples[len(training) :],
                    steps,
                    seed + index,
                    lambda: None,
                )
            except torch.OutOfMemoryError:
                pieces = pieces.halved()
        raise SkerryError(
            f"Block {index} does not fit in the memory of {', '.join(devices)} for tuning. Give more devices, "
            "or use --effort calibrated."
        )

    with _threads(threads):
        if not journal.blocks:
            states = (embedded(embedding, texts) for embedding in (decoder.embed, with_weights(decoder.embed, rounded)))
            journal.samples = list(map(Sample, texts, *states))
        for index in range(journal.blocks, len(decoder.blocks)):
            tuned = tune_block(index)
            logging.getLogger("skerry").debug(
                f"Block {index}: held-out error {tuned.error_before:.4g} before tuning, {tuned.error_after:.4g} after."
            )
            journal.finish_block(tuned.rows, tuned.training + tuned.held_out)
            result |= {weight: keep(weight, rows) for weight, rows in tuned.rows.items()}
            advance(steps)
    return result


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
