"""Tuning a whole model, with one block in memory at a time."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch.backends import cuda
from torch.utils import deterministic

from skerry.disk_cache import digest
from skerry.errors import SkerryError
from skerry.layers.decoder import Decoder
from skerry.layers.rebuilding import with_weights
from skerry.quantization.tuning.block import BlockTuner, Pieces, Tuned
from skerry.quantization.tuning.journal import Journal
from skerry.quantization.tuning.samples import Sample, embedded
from skerry.weights import Weight

STEPS = 32  # for each block
_FEWEST_TOKENS = 128
_HOST_IS_FULL = "DefaultCPUAllocator"  # in a plain RuntimeError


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
    Neither text is empty. `advance` is given `steps` for each block in all.
    """
    training = [list(map(int, tokens)) for tokens in sequences]
    texts = training + [list(map(int, tokens)) for tokens in held_out]
    formats = [(weight.name, weight.format.name) for weight in rounded.values()]
    recipe = digest((texts, len(training), sorted(formats), steps, seed))
    journal = Journal(folder, recipe, texts)
    result = {**rounded, **{weight: keep(weight, rows) for weight, rows in journal.tuned_rows(decoder.weights)}}
    advance(journal.blocks * steps)
    pieces = Pieces()
    with _repeatable(threads):
        if not journal.blocks:
            states = (embedded(embedding, texts) for embedding in (decoder.embed, with_weights(decoder.embed, rounded)))
            journal.samples = list(map(Sample, texts, *states))
        for index in range(journal.blocks, len(decoder.blocks)):
            head = decoder.head if index == len(decoder.blocks) - 1 else None
            tuner = BlockTuner(decoder.blocks[index], head, rounded, list(map(torch.device, devices)), pieces)
            samples = journal.samples[: len(training)], journal.samples[len(training) :]
            tuned, pieces = _within_memory(tuner, *samples, steps, seed + index, advance)
            logging.getLogger("skerry").debug(
                f"Block {index}: held-out error {tuned.error_before:.4g} before tuning, {tuned.error_after:.4g} after."
            )
            journal.finish_block(tuned.rows, tuned.training + tuned.held_out)
            result |= {weight: keep(weight, rows) for weight, rows in tuned.rows.items()}
            del tuned, samples
    return result


def _within_memory(
    tuner: BlockTuner,
    training: Sequence[Sample],
    held_out: Sequence[Sample],
    steps: int,
    seed: int,
    advance: Callable[[int], None],
) -> tuple[Tuned, Pieces]:
    """Starts the block again in smaller pieces for as long as memory runs out. Also gives the size that fitted."""
    reported = 0

    def reach(step: int) -> None:
        nonlocal reported
        advance(max(step - reported, 0))
        reported = max(step, reported)

    while True:
        try:
            return tuner.tune(training, held_out, steps, seed, reach), tuner.pieces
        except (MemoryError, RuntimeError) as error:
            if not isinstance(error, MemoryError | torch.OutOfMemoryError) and _HOST_IS_FULL not in str(error):
                raise
        if tuner.pieces.tokens <= _FEWEST_TOKENS:
            raise SkerryError(
                f"Tuning ran out of memory on {', '.join(map(str, tuner.devices))}, even in its smallest pieces. It "
                "needs about 12 bytes for each weight of a block. Give more devices with --device, or use --effort "
                "calibrated."
            )
        tuner = replace(tuner, pieces=tuner.pieces.halved())


@contextmanager
def _repeatable(threads: int) -> Iterator[None]:
    """Torch's settings are the process's, so they are put back."""
    with ExitStack() as undo, torch.enable_grad():
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        undo.callback(setattr, deterministic, "fill_uninitialized_memory", deterministic.fill_uninitialized_memory)  # type: ignore[attr-defined]
        undo.callback(cuda.enable_mem_efficient_sdp, cuda.mem_efficient_sdp_enabled())
        torch.set_num_threads(threads)
        torch.set_deterministic_debug_mode("warn")
        deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        cuda.enable_mem_efficient_sdp(False)  # its backward pass adds in any order
        yield
