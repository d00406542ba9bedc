"""How far a quantized model's predictions are from its source's, measured a stage at a time."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from skerry.engine.predictions import Prediction
from skerry.layers.decoder import Decoder
from skerry.quantization.method import Divergence
from skerry.quantization.stages import Workers, predictions, stages_of, steps_of
from skerry.weights import Weight


def measure(
    decoder: Decoder,
    versions: Sequence[Mapping[Weight, Weight]],
    sequences: Sequence[Sequence[int]],
    workers: Workers,
    title: str,
) -> list[Divergence]:
    """Of each version of the weights. The source runs once for all of them."""
    steps, (*body, head) = steps_of(sequences), stages_of(decoder)
    models = [{}, *versions]
    states: list[list[Any]] = [[None] * len(steps) for _ in models]
    totals = np.zeros((len(versions), 2))  # of the divergence, and of the tokens that agree
    with workers.stages_bar(title, decoder) as advance, ExitStack() as held:
        for stage in body:
            for weights, own in zip(models, states, strict=True):
                with stage.running(weights, workers.threads) as run:
                    own[:] = map(run, steps, own)
            advance(1)
        heads = [held.enter_context(head.running(weights, workers.threads)) for weights in models]
        for step_states in zip(*states, strict=True):
            rows = (predictions(run, state, decoder.vocabulary) for run, state in zip(heads, step_states, strict=True))
            for theirs, *ours in zip(*rows, strict=True):
                reference = Prediction(theirs)
                totals += [(reference.divergence(row), reference.agrees(row)) for row in ours]
        advance(1)
    tokens = sum(map(len, sequences))
    return [Divergence(tokens, *means) for means in (totals / tokens).tolist()]
