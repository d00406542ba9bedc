"""How likely the model itself found a token, before any sampling option or constraint."""

import functools
import math
from typing import NamedTuple

import numpy as np

from skerry.backends.cpu.vector import (
    Kernel,
    Native,
    Value,
    best_instruction_set,
    compile_kernel,
    exp,
    f32,
    i32,
    maximum,
)
from skerry.engine.sampler_kernel import FAINTEST, WIDTH

MOST_ALTERNATIVES = 20


class Logprobs(NamedTuple):
    """Natural logarithms."""

    chosen: float
    top: tuple[tuple[int, float], ...]  # the likeliest tokens and theirs, best first; the chosen one may be among them


def logprobs(logits: np.ndarray, token: int, alternatives: int) -> Logprobs:
    """The largest of `logits` must be finite, and none NaN."""
    row, places = np.ascontiguousarray(logits, np.float32), max(alternatives, 1)
    tokens, scores = np.empty(places, np.int32), np.full(places + 1, -np.inf, np.float32)
    ranking_kernel()(row, len(row), places, tokens, scores)
    *best, total = scores.tolist()
    offset = best[0] + math.log(total)
    ranked = zip(tokens.tolist(), best[:alternatives], strict=False)
    return Logprobs(float(row[token]) - offset, tuple((i, score - offset) for i, score in ranked if score > -math.inf))


@functools.cache
def ranking_kernel() -> Native:
    return compile_kernel(best_instruction_set(), rank_tokens)


def rank_tokens(k: Kernel) -> None:
    """Fills `places` tokens and their scores, which start as -inf. After the scores goes the softmax's denominator."""
    logits, count, places, tokens, scores = k.pointer(f32), k.integer(), k.integer(), k.pointer(i32), k.pointer(f32)
    whole_rows = count // WIDTH * WIDTH

    def rank(first: Value, stop: Value) -> None:
        with k.loop(first, stop) as token, k.when(logits[token] > scores[places - 1]):
            place = k.variable(places.type)
            place.value = places - 1
            with k.loop(places - 1):
                k.leave_if(scores[place.value - 1] >= logits[token])
                scores[place.value], tokens[place.value] = scores[place.value - 1], tokens[place.value - 1]
                place.value -= 1
            scores[place.value], tokens[place.value] = logits[token], token.to(i32)

    with k.loop(0, whole_rows, WIDTH) as start, k.when((logits + start).load(WIDTH).max() > scores[places - 1]):
        rank(start, start + WIDTH)
    rank(whole_rows, count)

    top, sums, rest = scores[0], k.variable(f32[WIDTH]), k.variable(f32)
    with k.loop(0, whole_rows, WIDTH) as start:
        sums.value = sums.value + exp(maximum((logits + start).load(WIDTH) - top, FAINTEST))
    with k.loop(whole_rows, count) as token:
        rest.value = rest.value + exp(maximum(logits[token] - top, FAINTEST))
    scores[places] = sums.value.sum() + rest.value
