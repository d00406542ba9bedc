"""Norms, rotation, the cache and attention, against the torch backend."""

import numpy as np
import pytest

from skerry.cache.layout import pages_for
from skerry.executor import Chunk
from tests.gpu.comparison import FLOAT16, FLOAT32, ON_GPU, Backends, activations, assert_close, cases


def attention(backends, heads, chunks, size=1.0):
    """Both backends' rotated queries and attention outputs."""
    tokens, cached = sum(len(chunk.tokens) for chunk in chunks), heads.cache.heads
    queries, keys, values = (
        activations(tokens, count * heads.cache.head_size, 3 * tokens + seed) * size
        for seed, count in enumerate((heads.queries, cached, cached))
    )

    def forward(ops):
        rotated = ops.rotate_and_cache(queries, keys, values, heads)
        return rotated, ops.attend(rotated, heads)

    return zip(*backends.both(forward, chunks), strict=True)


@pytest.mark.parametrize(
    ("queries", "cached", "size", "options"),
    cases(
        [(3, 1, 80, {"norms": True, "turned": 32, "magnitude": 1.2}), (2, 2, 16, {"interleaved": True})],
        [(32, 4, 128, {"norms": True}), (9, 3, 64, {"interleaved": True}), (14, 2, 96, {}), (8, 1, 256, {})],
    ),
)
def test_ragged_steps_over_scattered_pages(weights, queries, cached, size, options):
    heads = weights.heads(0, queries, cached, size, **options)
    # The lengths of three sequences' chunks in each step.
    steps = [(2500, 63, 0), (700, 1, 130), (1, 1, 1), (1, 0, 0), (2, 5, 0)] if ON_GPU else [(63, 2, 0), (3, 1, 1)]
    each = pages_for(sum(step[0] for step in steps))
    pages = np.random.default_rng(0).permutation(3 * each).reshape(3, -1).tolist()
    backends, starts = Backends(heads, pages=3 * each), np.zeros(3, int)
    for lengths in steps:
        chunks = [Chunk([0] * n, int(starts[i]), pages[i], 0) for i, n in enumerate(lengths) if n]
        starts += lengths
        rotated, mixed = attention(backends, heads, chunks)
        assert_close(*rotated, FLOAT32)
        assert_close(*mixed, FLOAT16)
        backends.resident.processors += 4  # enough for the interpreter's next step to split its pages


def test_rotation_far_into_a_long_context(weights):
    heads, x = weights.heads(0, 1, 1, 64), activations(2, 64)
    chunks = [Chunk([0, 0], 200_000, [0] * pages_for(200_002), 0)]
    assert_close(*Backends(heads, pages=1).both(lambda ops: ops.rotate_and_cache(x, x, x, heads), chunks), FLOAT32)


def test_huge_keys_and_values_saturate_and_huge_queries_do_not_overflow(weights):
    heads = weights.heads(0, 2, 1, 32)
    _, mixed = attention(Backends(heads, pages=1), heads, [Chunk([0] * 5, 0, [0], 0)], size=1e5)
    assert_close(*mixed, FLOAT16)


@pytest.mark.parametrize("width", cases([576], [2048, 7168]))
def test_a_sum_may_go_to_the_expected_norm_or_to_any_other(weights, width):
    first, second = weights.norm(width), weights.norm(width)
    x, branch = activations(2, width) * 1e5, activations(2, width, seed=1) * 1e5

    def forward(ops):
        results = []
        for norm, takes_the_sum in ((second, True), (first, True), (second, False)):
            ops.norm(x, first)
            total = ops.add(x, branch, 0.22)
            results += total, ops.norm(total if takes_the_sum else x, norm)
        return results

    for ours, reference in zip(*Backends(first, second).both(forward), strict=True):
        assert_close(ours, reference, FLOAT32)
