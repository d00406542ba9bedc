"""Norms, rotation, the cache and attention, against the torch backend."""

from dataclasses import replace

import pytest

from skerry.cache.layout import KeysAndValues, pages_for
from skerry.executor import Chunk
from skerry.layers.decoder import Block
from skerry.ops import Heads, Rotation
from skerry.ops.attention import LatentHeads
from tests.gpu.comparison import FLOAT16, FLOAT32, Backends, activations, assert_close, cases, ragged_steps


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
    backends = Backends(heads, pages=160)
    for chunks in ragged_steps():
        rotated, mixed = attention(backends, heads, chunks)
        assert_close(*rotated, FLOAT32)
        assert_close(*mixed, FLOAT16)
        backends.resident.processors += 4  # enough for the interpreter's next step to split its pages


@pytest.mark.parametrize(("queries", "cached", "size", "window"), cases([(2, 1, 16, 2)], [(64, 8, 64, 128)]))
def test_a_window_and_sinks(weights, queries, cached, size, window):
    heads = replace(weights.heads(0, queries, cached, size), window=window, sinks=weights.stored(["F32"], queries))
    backends = Backends(heads, pages=160)
    for chunks in ragged_steps():
        assert_close(*tuple(attention(backends, heads, chunks))[1], FLOAT16)
        backends.resident.processors += 2


@pytest.mark.parametrize(
    ("count", "rank", "own", "shared", "turned", "name"),
    cases([(2, 40, 24, 8, 8, "F16")], [(16, 512, 128, 64, 64, "Q8_0"), (128, 512, 128, 64, 0, "BF16")]),
)
def test_latent_attention(weights, count, rank, own, shared, turned, name):
    rotation = Rotation(tuple(0.5**pair for pair in range(turned // 2)), True)
    heads = Heads(count, KeysAndValues(0, 1, rank + shared, rank), rotation, (own + shared) ** -0.5)
    expansions = weights.weight(name, count, rank, own), weights.weight(name, count, own, rank)
    latent = LatentHeads(heads, weights.norm(rank), *expansions)
    backends = Backends(latent, pages=160)
    for seed, chunks in enumerate(ragged_steps(first=5)):
        tokens = sum(len(chunk.tokens) for chunk in chunks)
        inputs = activations(tokens, count * (own + shared), seed), activations(tokens, rank + shared, seed + 9)
        assert_close(*backends.both(lambda ops, x=inputs: ops.attend_latent(*x, latent), chunks), FLOAT16)
        backends.resident.processors += 2


@pytest.mark.parametrize("size", [24, 72])
def test_a_grouped_norm_with_a_weight_for_one_run_or_for_all(weights, size):
    norm, x = replace(weights.norm(size), group=24), activations(2, 72)
    assert_close(*Backends(norm).both(lambda ops: ops.norm(x, norm)), FLOAT32)


@pytest.mark.parametrize(("count", "function"), [(1, "sigmoid"), (3, "silu"), (72, "silu")])
def test_gates(count, function):
    x, gates = activations(2, 72), activations(2, count, seed=1)
    assert_close(*Backends().both(lambda ops: ops.gate(x, gates, function)), FLOAT32)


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

    for ours, reference in zip(*Backends(Block(first, None, second, None)).both(forward), strict=True):
        assert_close(ours, reference, FLOAT32)
