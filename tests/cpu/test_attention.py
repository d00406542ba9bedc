import numpy as np
import pytest

from skerry.cache.layout import KeysAndValues
from skerry.ops import Heads, Norm, Rotation
from tests.cpu.harness import Recorded, assert_close
from tests.cpu.stepping import LENGTHS, in_steps, on_torch

# cached heads, group, head size, rotated pairs, interleaved, normed, window, sinks
SHAPES = [
    (2, 2, 64, 32, False, False),
    (3, 3, 22, 7, True, True),
    (1, 7, 80, 19, False, True),
    (2, 1, 128, 64, True, False),
    (2, 2, 64, 32, False, False, 37, True),
    (2, 2, 64, 32, False, False, 300, False),
    (2, 2, 64, 32, False, False, None, True),
]


class Layer:
    def __init__(self, store, rng, cached, group, size, pairs, interleaved, normed, window=None, sinks=False):
        self.gains = rng.normal(1, 0.3, (2, size)) if normed else None
        norms = [Norm(store.floats(gain), 0.01) for gain in self.gains] if normed else []
        rotation = Rotation(tuple(300.0 ** (-np.arange(pairs) / pairs)), interleaved, 1.1)
        sinks = store.floats(rng.normal(2, 3, cached * group)) if sinks else None
        self.heads = Heads(
            cached * group, KeysAndValues(0, cached, size), rotation, 0.25, *norms, window=window, sinks=sinks
        )
        self.widths = [cached * group * size, cached * size, cached * size]

    def inputs(self, rng, tokens):
        return [rng.standard_normal((tokens, width)).astype(np.float32) for width in self.widths]

    def forward(self, ops, *inputs):
        return ops.attend(ops.rotate_and_cache(*inputs, self.heads), self.heads)

    def record(self, isa, threads):
        return Recorded(isa, self.forward, self.widths, [self.heads], threads)

    def expected(self, *inputs):
        heads, rotation = self.heads, self.heads.rotation
        queries, keys, values = (x.reshape(len(x), -1, heads.cache.head_size).astype(float) for x in inputs)
        pairs = np.arange(len(rotation.frequencies))
        first, second = (2 * pairs, 2 * pairs + 1) if rotation.interleaved else (pairs, pairs + len(pairs))
        turns = rotation.magnitude * np.exp(1j * np.arange(len(keys))[:, None, None] * np.array(rotation.frequencies))
        for index, x in enumerate((queries, keys)):
            if self.gains is not None:
                x *= self.gains[index] / np.sqrt((x**2).mean(-1, keepdims=True) + 0.01)
            turned = (x[..., first] + 1j * x[..., second]) * turns
            x[..., first], x[..., second] = turned.real, turned.imag
        keys, values = (
            x.clip(-65504, 65504).astype(np.float16).astype(float).repeat(heads.queries // heads.cache.heads, 1)
            for x in (keys, values)
        )
        scores = queries.swapaxes(0, 1) @ keys.transpose(1, 2, 0) * heads.score_scale
        visible = np.tri(len(keys), dtype=bool) & ~np.tri(len(keys), k=-(heads.window or len(keys)), dtype=bool)
        scores = np.where(visible, scores, -np.inf)
        sinks = heads.sinks.floats()[:, None, None] if heads.sinks else -np.inf
        mixed = np.exp(scores - np.logaddexp(np.logaddexp.reduce(scores, -1, keepdims=True), sinks)) @ values.swapaxes(
            0, 1
        )
        return mixed.swapaxes(0, 1).reshape(len(keys), -1)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_attention_is_right_and_the_same_bits_in_any_step(isa, shape, store, rng):
    layer = Layer(store, rng, *shape)
    sequences = [layer.inputs(rng, length) for length in LENGTHS]
    alone = layer.record(isa, threads=1)
    wholes = [alone(*inputs) for inputs in sequences]
    for inputs, whole in zip(sequences, wholes, strict=True):
        assert_close(whole, layer.expected(*inputs), 5e-3)  # a key near a float16 tie can round either way

    # With three threads, sections are shared out.
    for stepped, whole in zip(in_steps(layer.record(isa, threads=3), sequences, rng), wholes, strict=True):
        np.testing.assert_array_equal(stepped, whole)


def test_keys_and_values_beyond_float16_saturate(isa, store, rng):
    layer = Layer(store, rng, *SHAPES[0])
    queries, keys, values = layer.inputs(rng, 9)
    keys[:, 31], queries[:, 31], queries[:, 63], values[:, 5] = 1e5, 0, 0, -1e5
    assert_close(layer.record(isa, threads=1)(queries, keys, values), layer.expected(queries, keys, values), 1e-3)


@pytest.mark.parametrize("shape", SHAPES[-3:], ids=str)
def test_the_torch_backend_has_the_same_windows_and_sinks(shape, store, rng):
    pytest.importorskip("torch")
    layer = Layer(store, rng, *shape)
    sequences = [layer.inputs(rng, length) for length in LENGTHS]
    for stepped, inputs in zip(in_steps(on_torch(layer.forward), sequences, rng), sequences, strict=True):
        assert_close(stepped, layer.expected(*inputs), 5e-3)
