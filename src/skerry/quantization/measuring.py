"""How far a quantized model's predictions are from its source's, measured a stage at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from skerry.layers.decoder import Decoder
from skerry.quantization.method import Divergence
from skerry.quantization.stages import Predictions, stages_of, steps_of
from skerry.weights import Weight


def measure(
    decoder: Decoder,
    rounded: Mapping[Weight, Weight],
    sequences: Sequence[Sequence[int]],
    threads: int,
    advance: Callable[[int], None],
) -> Divergence:
    """`advance` counts stages."""
    steps, (*body, head) = steps_of(sequences), stages_of(decoder)
    source: list[Any] = [None] * len(steps)
    quantized = source.copy()
    for stage in body:
        for states, others in ((source, {}), (quantized, rounded)):
            with stage.running(others, threads) as run:
                states[:] = map(run, steps, states)
        advance(1)
    divergence = agreements = 0.0
    with head.running({}, threads) as theirs, head.running(rounded, threads) as ours:
        for step, their_state, our_state in zip(steps, source, quantized, strict=True):
            reference, logits = Predictions(theirs(step, their_state)), ours(step, our_state)
            divergence += reference.divergences(logits).sum()
            agreements += reference.agreements(logits).sum()
            del reference, logits
    advance(1)
    tokens = sum(map(len, sequences))
    return Divergence(tokens, float(divergence) / tokens, float(agreements) / tokens)
