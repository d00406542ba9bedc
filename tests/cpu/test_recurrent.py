"""The recurrent kernels against their definitions in float64."""

import numpy as np
import pytest

from skerry.cache.state import RecurrentState
from skerry.executor import Chunk
from skerry.ops import Convolution, DeltaRule
from tests.cpu.harness import Recorded, assert_close

TOKENS = 75


def in_pieces(run, arrays):
    """The same sequence in uneven chunks, in a slot that held NaN, with a neighbour that keeps starting anew."""
    run(*(np.full_like(array[:20], np.nan) for array in arrays), chunks=[Chunk([0] * 20, 0, [0], 0, 2)])
    pieces, start = [], 0
    for count in (1, 2, 1, 37, 1, 33):
        chunks = [Chunk([0] * 3, 0, [2], 0, 1), Chunk([0] * count, start, [0, 1], 0, 2)]
        pieces.append(run(*(np.concatenate([x[-3:], x[start : start + count]]) for x in arrays), chunks=chunks)[3:])
        start += count
    return np.concatenate(pieces)


@pytest.mark.parametrize(("channels", "taps", "dilation"), [(1061, 4, 1), (1061, 4, 3), (20, 1, 1)])
def test_convolution(isa, store, channels, taps, dilation):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(TOKENS, channels)), rng.normal(size=(channels, taps))
    convolution = Convolution.over(channels, store.floats(weights), dilation)
    filters = np.zeros((channels, (taps - 1) * dilation + 1))
    filters[:, ::dilation] = weights[:, ::-1]
    sums = np.stack([np.convolve(*pair)[:TOKENS] for pair in zip(x.T, filters, strict=True)], 1)
    run = Recorded(isa, lambda ops, x: ops.convolve(x, convolution), [channels])
    whole = run(x)
    assert_close(whole, sums / (1 + np.exp(-sums)))
    np.testing.assert_array_equal(in_pieces(run, [x]), whole)


def delta_rule_by_definition(queries, keys, values, kept, shares):
    """One head."""
    queries, keys = (x / np.sqrt(np.square(x).sum(1, keepdims=True) + 1e-6) for x in (queries, keys))
    state, outputs = np.zeros((keys.shape[1], values.shape[1])), []
    for query, key, value, decay, share in zip(queries, keys, values, kept, shares, strict=True):
        state = (np.eye(len(key)) - share * np.outer(key, key)) @ (decay[:, None] * state) + share * np.outer(
            key, value
        )
        outputs.append(query @ state / np.sqrt(len(key)))
    return np.array(outputs)


@pytest.mark.parametrize(
    ("key_size", "value_size", "by_row", "tiled", "joined"),
    [(21, 150, False, False, True), (21, 150, False, True, False), (32, 64, True, False, False)],
)
def test_delta_rule(isa, store, key_size, value_size, by_row, tiled, joined):
    rng, heads = np.random.default_rng(0), 6
    queries, keys = rng.normal(size=(2, TOKENS, 2, key_size))
    keys[5], queries[6], keys[7] = 0, 1e-4 * queries[6], 1e5 * keys[7]
    values, strengths = rng.normal(size=(TOKENS, heads, value_size)), 2 * rng.normal(size=(TOKENS, heads))
    decays = 3 * rng.normal(size=(TOKENS, heads, key_size if by_row else 1))
    decays[40], decays[41] = 1e4, -1e4
    rate, bias = -np.geomspace(0.01, 16, heads), rng.normal(size=decays.shape[1:])
    kept, shares = np.exp(rate[:, None] * np.logaddexp(0, decays + bias)), 1 / (1 + np.exp(-strengths))
    expected = [
        delta_rule_by_definition(queries[:, shared], keys[:, shared], values[:, head], kept[:, head], shares[:, head])
        for head, shared in enumerate([0, 1] * 3 if tiled else [0, 0, 0, 1, 1, 1])
    ]

    state = RecurrentState((heads, key_size, value_size))
    rule = DeltaRule(state, 2, store.floats(rate), store.floats(bias.ravel()), tiled)
    inputs = [x.reshape(TOKENS, -1) for x in (queries, keys, values)]
    arrays = [decays.reshape(TOKENS, -1), strengths, *([np.hstack(inputs)] if joined else inputs)]

    def recorded(threads):
        widths = [array.shape[1] for array in arrays]
        return Recorded(isa, lambda ops, a, b, *qkv: ops.delta_rule(qkv, a, b, rule), widths, threads=threads)

    whole = recorded(1)(*arrays)
    assert_close(whole, np.hstack(expected))
    np.testing.assert_array_equal(in_pieces(recorded(5), arrays), whole)
