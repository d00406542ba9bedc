"""A format is one description: shapes that no listed format has either run, or are refused in words."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

from skerry import SkerryError
from skerry.backends.cpu.vector import runnable
from skerry.executor import Chunk
from skerry.formats import F32, BlockFormat, Field, Plane, dequantize
from skerry.ops import Linear
from skerry.quantization.encoder import Encoder
from tests.blocks import random_stored
from tests.cpu.harness import Recorded, assert_close
from tests.cpu.test_products import rounded

TQ2_0 = BlockFormat(
    "TQ2_0", 66, Field((Plane.of(2, 256, lambda i: (i // 128 * 32 + i % 32, i // 32 % 4 * 2)),), zero=1), d_offset=64
)


def described(block, bits, zero=0, scales=None, mins=None, dmin=False, codebook=None):
    """`scales` and `mins` are a count and a width. After d and dmin, every bit of a field has a plane of its own."""
    end = 32

    def field(count, width, zero=0):
        nonlocal end
        planes = tuple(Plane(1, tuple(range(end + bit * count, end + (bit + 1) * count))) for bit in range(width))
        end += count * width
        return Field(planes, zero)

    codes, scales, mins = field(block, bits, zero), scales and field(*scales), mins and field(*mins)
    return BlockFormat("NEW", -(-end // 16) * 2, codes, 0, 2 if dmin else None, -1, scales, mins, codebook)


def assert_runs(isa, format, stored, weights, store, rng):
    x, weight = rng.standard_normal((9, weights.shape[1])), store.stored(format, stored)
    x[0], x[1] = 1, np.sign(weights[0])  # the largest sums
    run = Recorded(isa, lambda ops, x: ops.linear(x, Linear(weight))[0], [x.shape[1]], threads=1)
    assert_close(run(x), rounded(format, x) @ weights.T)
    np.testing.assert_array_equal(run(x[:2]), run(x)[:2])
    embed, ids = Recorded(isa, lambda ops: ops.embed(weight, 1), [], threads=1), list(range(len(weights)))
    assert_close(embed(chunks=[Chunk(ids, 0, [0], 0)]), weights)


def test_a_wide_block_without_scales_is_written(monkeypatch, rng):
    monkeypatch.setattr("skerry.quantization.encoder.encoder.FORMATS", {"TQ2_0": TQ2_0})
    ternary = rng.integers(-1, 2, (40, 512)).astype(np.float32) / 4
    written = gguf.dequantize(Encoder(F32, TQ2_0)(ternary.view(np.uint8)), gguf.GGMLQuantizationType.TQ2_0)
    np.testing.assert_array_equal(written, ternary)


def test_a_wide_block_without_scales_runs(isa, store, rng):
    stored = random_stored(TQ2_0, 40, 512, rng)
    assert_runs(isa, TQ2_0, stored, gguf.dequantize(stored, gguf.GGMLQuantizationType.TQ2_0), store, rng)


@pytest.mark.parametrize(
    "format",
    [described(128, 1, codebook=(-1, 1)), described(64, 3, scales=(4, 5), mins=(4, 5), dmin=True)],
    ids=["signs", "narrow minima"],
)
def test_other_widths_run(format, store, rng):
    stored = random_stored(format, 40, 384, rng)
    assert_runs(runnable()[-1], format, stored, dequantize(format, stored), store, rng)


@pytest.mark.parametrize("isa", [isa for isa in runnable() if isa.byte_products == "pairs"], ids=lambda isa: isa.name)
def test_a_zero_point_comes_off_sums_that_overflow_16_bits(isa, store, rng):
    format = described(32, 7, zero=64)
    stored = random_stored(format, 40, 64, rng)
    weights = dequantize(format, stored)
    assert_runs(isa, format, stored, weights, store, rng)


@pytest.mark.parametrize(
    ("format", "need"),
    [
        (described(96, 4), "blocks of 32, 64, 128 or 256"),
        (described(256, 4, scales=(8, 9)), "up to 8 bits"),
        (described(32, 5, codebook=tuple(range(32))), "up to 16"),
        (described(32, 8), "from -128 to 127"),
        (described(256, 4, scales=(4, 4)), "every 16 or 32 columns"),
        (described(64, 4, scales=(2, 4)), "at least four"),
        (described(256, 4, scales=(8, 4), mins=(8, 4)), "only with a dmin"),
        (described(32, 4, zero=8, dmin=True), "start at 0"),
        (replace(described(32, 4, dmin=True), d_is_exponent=True), "a float16 d"),
        (described(256, 4, scales=(8, 6), mins=(8, 4), dmin=True), "of the same width"),
        (described(256, 4, scales=(8, 6), dmin=True), "as many minima as scales"),
        (described(256, 4, dmin=True), "only in blocks of 32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_kernels_would_get_wrong_is_refused(format, need, store, rng):
    weight = store.stored(format, random_stored(format, 4, format.block, rng))
    with pytest.raises(SkerryError, match=f"cannot run the format NEW. They take .*{need}"):
        Recorded(runnable()[-1], lambda ops, x: ops.linear(x, Linear(weight))[0], [format.block], threads=1)
