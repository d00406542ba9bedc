"""How far a quantized model's predictions are from its source's, measured a stage at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from skerry.engine.predictions import Prediction
from skerry.layers.decoder import Decoder
from skerry.quantization.method import Divergence
from skerry.quantization.stages import predictions, stages_of, steps_of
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
        for their_state, our_state in zip(source, quantized, strict=True):
            references = map(Prediction, predictions(theirs, their_state, decoder.vocabulary))
            for reference, row in zip(references, predictions(ours, our_state, decoder.vocabulary), strict=True):
                divergence += reference.divergence(row)
                agreements += reference.agrees(row)
    advance(1)
    tokens = sum(map(len, sequences))
    return Divergence(tokens, divergence / tokens, agreements / tokens)
