"""The convolution and the delta rule, against the torch backend."""

from dataclasses import replace

import numpy as np
import pytest

from skerry.cache.state import RecurrentState
from skerry.ops import Convolution, DeltaRule
from skerry.weights import computed
from tests.gpu.comparison import FLOAT32, Backends, activations, assert_close, cases, ragged_steps


@pytest.mark.parametrize(("width", "taps", "dilation"), cases([(70, 4, 1), (8, 3, 3)], [(8192, 4, 1), (2560, 4, 3)]))
def test_convolution(weights, width, taps, dilation):
    convolution = Convolution.over(width, weights.stored(["F32"], width, taps), dilation)
    backends = Backends(convolution)
    for seed, chunks in enumerate(ragged_steps(first=35)):
        x = activations(sum(len(chunk.tokens) for chunk in chunks), width, seed)
        assert_close(*backends.both(lambda ops, x=x: ops.convolve(x, convolution), chunks), FLOAT32)


@pytest.mark.parametrize(
    ("shape", "key_heads", "tiled", "by_row"),
    cases(
        [((4, 6, 5), 2, False, False), ((4, 6, 5), 2, True, False), ((1, 12, 10), 1, False, True)],
        [((32, 128, 128), 16, True, False), ((32, 128, 128), 32, False, True)],
    ),
)
def test_delta_rule(weights, shape, key_heads, tiled, by_row):
    heads, decays = shape[0], shape[0] * (shape[1] if by_row else 1)
    rate = weights.stored(["F32"], heads)
    rate = replace(rate, parts=(computed(rate.parts[0], (heads,), lambda values: -np.exp(2 * values - 2)),))
    rule = DeltaRule(RecurrentState(shape), key_heads, rate, weights.stored(["F32"], decays), tiled)
    backends = Backends(rule)
    for step, chunks in enumerate(ragged_steps(first=2)):
        tokens = sum(len(chunk.tokens) for chunk in chunks)
        widths = rule.widths if by_row else [sum(rule.widths)]
        inputs = [activations(tokens, width, 3 * step + seed) for seed, width in enumerate(widths)]
        arguments = inputs, 4 * activations(tokens, decays, 20 + step), activations(tokens, heads, 30 + step), rule
        assert_close(*backends.both(lambda ops, given=arguments: ops.delta_rule(*given), chunks), 5 * FLOAT32)
