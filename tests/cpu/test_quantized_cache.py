"""The q8 and q4 caches, against exact attention and against the torch backend's rounding."""

from dataclasses import replace

import numpy as np
import pytest

from skerry.backends.cpu.vector import runnable
from skerry.cache.layout import KeysAndValues
from skerry.executor import Chunk
from tests.cpu import test_attention, test_indexed_attention, test_latent_attention
from tests.cpu.stepping import LENGTHS, in_steps, on_torch

FORMATS = ["q8", "q4"]
NOISE = {"q8": 0.02, "q4": 0.2}  # on Gaussian inputs with sharp scores, which have nothing to exploit
FASTEST = runnable()[-1]
# Compiling takes the time, so every instruction set runs one case, and the fastest runs the rest.
CASES = [
    *(pytest.param(isa, "q4", True, (1, 6, 80, 19, True, True), id=f"{isa.name}-q4-biased") for isa in runnable()),
    pytest.param(FASTEST, "q8", False, (2, 6, 22, 7, True, True), id="q8"),
    pytest.param(FASTEST, "q4", False, (2, 6, 64, 32, False, False, 37, True), id="q4-window-sinks"),
]


@pytest.fixture
def isa():
    return FASTEST


def in_format(heads, kv, **changes):
    return replace(heads, cache=replace(heads.cache, format=kv, **changes))


def errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def check(isa, rng, kv, record, forward, sequences, expected):
    alone, stepped = record(isa, threads=1), in_steps(record(isa, threads=3), sequences, rng)
    for inputs, outputs, exact in zip(sequences, stepped, expected, strict=True):
        np.testing.assert_array_equal(outputs, alone(*inputs))
        assert NOISE[kv] / 20 < errors(outputs, exact).mean() < NOISE[kv]
    pytest.importorskip("torch")
    for outputs, reference in zip(stepped, in_steps(on_torch(forward), sequences, rng), strict=True):
        assert np.median(errors(outputs, reference)) < 1e-3  # a number near a tie can round either way
        assert errors(outputs, reference).max() < NOISE[kv]


@pytest.mark.parametrize(("isa", "kv", "biased", "shape"), CASES)
def test_ordinary_heads(isa, kv, biased, shape, store, rng):
    layer = test_attention.Layer(store, rng, *shape)
    layer.heads, sequences = (
        in_format(layer.heads, kv, biased_keys=biased),
        [layer.inputs(rng, length) for length in LENGTHS],
    )
    check(isa, rng, kv, layer.record, layer.forward, sequences, [layer.expected(*inputs) for inputs in sequences])


@pytest.mark.parametrize(("kv", "shape"), [("q8", (6, 72, 20, 12, 24, 6)), ("q4", (6, 136, 8, 16, 10, 0))], ids=str)
def test_latent_heads(isa, kv, shape, store, rng):
    layer = test_latent_attention.Layer(store, rng, *shape)
    layer.latent = replace(layer.latent, heads=in_format(layer.latent.heads, kv))
    expected = [layer.expected(*inputs) for inputs in layer.sequences]
    check(isa, rng, kv, layer.record, layer.forward, layer.sequences, expected)


def test_indexed_heads(isa, store, rng):
    case = test_indexed_attention.Case(store, rng, 3, 30)
    case.layer = replace(case.layer, heads=in_format(case.layer.heads, "q4"))
    check(isa, rng, "q4", case.record, case.layer.forward, case.sequences, case.expected)


@pytest.fixture
def layer(store, rng):
    layer = test_attention.Layer(store, rng, 2, 6, 64, 32, False, False)
    layer.heads = in_format(layer.heads, "q4")
    return layer


@pytest.mark.parametrize("kv", FORMATS)
def test_a_key_bias_in_the_hundreds_costs_little_at_any_frequency(isa, kv, layer, rng):
    layer.heads = in_format(layer.heads, kv, biased_keys=True)
    queries, keys, values = layer.inputs(rng, 300)
    keys[:, [0, 9, 31, 100]] += 300, -200, 500, 400
    queries.reshape(300, -1, 32)[..., [0, 9, 31, 4]] *= 0.01  # or each token would attend to just one other
    found = errors(layer.record(isa, threads=1)(queries, keys, values), layer.expected(queries, keys, values))
    assert max(found[:64].mean(), found[64:].mean()) < 1.5 * NOISE[kv]


def test_a_full_page_can_be_shared_or_copied_as_bytes(isa, layer, rng):
    inputs, run = layer.inputs(rng, 300), layer.record(isa, threads=1)
    whole, pages = run(*inputs), run.pages(layer.heads)
    pages[30] = pages[2]
    pages[2:5] = 0xFF
    rest = run(*(x[192:] for x in inputs), chunks=[Chunk([0] * 108, 192, [0, 1, 30, 21, 20], 0)])
    np.testing.assert_array_equal(rest, whole[192:])


def test_zeros_and_huge_numbers_stay_finite_and_nan_is_not_hidden(isa, layer, rng):
    run, (queries, keys, values) = layer.record(isa, threads=1), layer.inputs(rng, 70)
    assert not run(0 * queries, 0 * keys, 0 * values).any()
    assert np.isfinite(run(queries * 1e5, keys * 1e5, values * 1e5)).all()
    for index in range(3):
        inputs = [x.copy() for x in (queries, keys, values)]
        inputs[index][66, 3] = np.nan
        assert np.isnan(run(*inputs)).any(1)[:67].nonzero()[0].tolist() == [66]


@pytest.mark.parametrize(
    ("size", "latent"), [*((size, None) for size in (32, 48, 64, 80, 96, 128, 192, 256)), (576, 512), (288, 256)]
)
def test_q4_takes_at_most_five_bits_a_value(size, latent):
    plain = KeysAndValues(0, 2, size, latent)
    assert 4 < 16 * replace(plain, format="q4").bytes_per_token / plain.bytes_per_token <= 5
