"""The q8 and q4 caches against the torch backend: the same words in the pages, and the same attention over them."""

from dataclasses import replace

import pytest
import torch

from skerry.backends.torch.ops import TorchOps
from skerry.cache.layout import KeysAndValues
from skerry.executor import Chunk
from skerry.ops import Heads, Rotation
from skerry.ops.attention import LatentHeads
from tests.gpu.comparison import FLOAT16, ON_GPU, Backends, activations, assert_close, cases

PAGES = [5, 0, 3, 2, *range(6, 20)]
# The interpreter is slow to write a token, so there the torch backend writes all but those around the pages' edges.
LENGTHS = (700, 1, 66, 1, 1, 300) if ON_GPU else (2, -61, 2, -126, 2, 1)


def compare(backends, heads, forward):
    start, resident = 0, backends.resident
    for length in LENGTHS:
        chunks = [Chunk([0] * abs(length), start, PAGES, 0)]
        start += abs(length)
        if length < 0:
            for cache in (backends.cache, resident.shared_cache):
                forward(TorchOps(backends.weights, chunks, cache), -length, start)
            continue
        ours, reference = backends.both(lambda ops, at=(length, start): forward(ops, *at), chunks)
        # Now and then a code rounds the other way, which moves a result by a small part of the cache's own error.
        assert_close(ours, reference, 10 * FLOAT16 if ON_GPU else FLOAT16)
        resident.processors += 2
    stored, expected = (
        cache.read(heads.cache, chunks, heads.rotation)[0] for cache in (resident.shared_cache, backends.cache)
    )
    assert torch.isclose(stored, expected, rtol=1e-3, atol=1e-3).flatten(1).all(1).float().mean() > 0.9


@pytest.mark.parametrize(
    ("name", "biased", "queries", "cached", "size", "options"),
    cases(
        [
            ("q8", False, 2, 2, 16, {}),
            ("q8", True, 2, 1, 20, {"interleaved": True}),
            ("q4", False, 1, 1, 128, {"turned": 32}),
        ],
        [("q4", True, 28, 4, 128, {}), ("q4", False, 9, 3, 64, {"norms": True}), ("q4", False, 8, 1, 256, {})],
    ),
)
def test_keys_and_values(weights, name, biased, queries, cached, size, options):
    heads = weights.heads(0, queries, cached, size, **options)
    heads = replace(heads, cache=replace(heads.cache, format=name, biased_keys=biased))

    def forward(ops, tokens, seed):
        asking, keys, values = (
            activations(tokens, count * size, 3 * seed + i) for i, count in enumerate((queries, cached, cached))
        )
        keys = keys + activations(1, cached * size)  # so that the centres matter
        return ops.attend(ops.rotate_and_cache(asking / 2, keys, values, heads), heads)

    compare(Backends(heads, pages=20), heads, forward)


@pytest.mark.parametrize(
    ("name", "count", "rank", "own", "shared"),
    cases([("q4", 2, 40, 24, 8)], [("q8", 16, 512, 128, 64), ("q4", 16, 512, 128, 64)]),
)
def test_latents(weights, name, count, rank, own, shared):
    rotation = Rotation(tuple(0.5**pair for pair in range(shared // 2)), True)
    heads = Heads(count, KeysAndValues(0, 1, rank + shared, rank, format=name), rotation, (own + shared) ** -0.5)
    expansions = weights.weight("F16", count, rank, own), weights.weight("F16", count, own, rank)
    latent = LatentHeads(heads, weights.norm(rank), *expansions)

    def forward(ops, tokens, seed):
        inputs = activations(tokens, count * (own + shared), seed), activations(tokens, rank + shared, seed + 9)
        return ops.attend_latent(*inputs, latent)

    compare(Backends(latent, pages=20), heads, forward)
