from dataclasses import replace

import gguf
import numpy as np
import pytest

from skerry.cache.layout import KeysAndValues
from skerry.formats import FORMATS
from skerry.ops import Heads, Norm, Rotation
from skerry.ops.attention import LatentHeads
from tests.cpu.harness import Recorded, assert_close
from tests.cpu.stepping import LENGTHS, in_steps, on_torch

# heads, latent, own and shared channels of a key, value size, rotated pairs
SHAPES = [(3, 72, 20, 12, 24, 6), (34, 40, 8, 5, 10, 0)]


class Layer:
    def __init__(self, store, rng, count, rank, own, shared, value_size, pairs):
        rotation = Rotation(tuple(300.0 ** -np.linspace(0, 1, pairs)), True, 1.1)
        heads = Heads(count, KeysAndValues(0, 1, rank + shared, latent=rank), rotation, 0.3)
        keys, values = (rng.normal(0, rank**-0.5, shape) for shape in ((count, rank, own), (count, value_size, rank)))
        norm = Norm(store.floats(rng.normal(1, 0.3, rank)), 0.01)
        self.latent = LatentHeads(heads, norm, store.floats(keys), store.floats(values))
        self.widths = [count * (own + shared), rank + shared]
        self.sequences = [[rng.standard_normal((n, w), np.float32) for w in self.widths] for n in LENGTHS]

    def forward(self, ops, queries, compressed):
        return ops.attend_latent(queries, compressed, self.latent)

    def record(self, isa, threads):
        return Recorded(isa, self.forward, self.widths, [self.latent.heads], threads)

    def expected(self, queries, compressed):
        """In the form that is trained, which expands every key and value."""
        heads, (_, rank, own), tokens = self.latent.heads, self.latent.keys.shape, len(queries)
        queries = queries.reshape(tokens, heads.queries, -1).swapaxes(0, 1).astype(float)
        latents, shared = compressed[:, :rank].astype(float), compressed[:, rank:].astype(float)
        latents *= self.latent.norm.weight.floats() / np.sqrt((latents**2).mean(-1, keepdims=True) + 0.01)
        if heads.rotation.frequencies:
            turns = 1.1 * np.exp(1j * np.outer(np.arange(tokens), heads.rotation.frequencies))
            shared = (shared.view(complex) * turns).view(float)
            queries[..., own:] = (queries[..., own:].copy().view(complex) * turns).view(float)
        scores = queries[..., :own] @ (latents @ self.latent.keys.floats()).mT + queries[..., own:] @ shared.T
        weights = np.exp(scores * heads.score_scale) * np.tri(tokens)
        mixed = weights / weights.sum(-1, keepdims=True) @ (latents @ self.latent.values.floats().mT)
        return mixed.swapaxes(0, 1).reshape(tokens, -1)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_latent_attention_is_right_and_the_same_bits_in_any_step(isa, shape, store, rng):
    layer = Layer(store, rng, *shape)
    alone, stepped = layer.record(isa, threads=1), in_steps(layer.record(isa, threads=3), layer.sequences, rng)
    for inputs, outputs in zip(layer.sequences, stepped, strict=True):
        assert_close(outputs, layer.expected(*inputs), 5e-3)
        np.testing.assert_array_equal(outputs, alone(*inputs))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_latent_attention_on_the_torch_backend(shape, store, rng):
    pytest.importorskip("torch")
    layer = Layer(store, rng, *shape)
    for inputs, outputs in zip(layer.sequences, in_steps(on_torch(layer.forward), layer.sequences, rng), strict=True):
        assert_close(outputs, layer.expected(*inputs), 5e-3)


def test_the_heads_matrices_may_be_quantized(isa, store, rng):
    layer = Layer(store, rng, 3, 96, 32, 12, 24, 6)
    keys, values = (
        store.stored(FORMATS["Q8_0"], gguf.quantize(weight.floats(), gguf.GGMLQuantizationType.Q8_0))
        for weight in (layer.latent.keys, layer.latent.values)
    )
    layer.latent, inputs = replace(layer.latent, keys=keys, values=values), layer.sequences[1]
    assert_close(layer.record(isa, threads=2)(*inputs), layer.expected(*inputs), 3e-2)  # inputs round to 8 bits
