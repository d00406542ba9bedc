import gguf
import numpy as np
import pytest
import torch

from skerry.errors import SkerryError
from skerry.formats import (
    BF16,
    F16,
    F32,
    FORMATS,
    GGUF_FORMATS,
    GGUF_TYPES,
    BlockFormat,
    GroupedFormat,
    dequantize,
    format_named,
    grouped_rows,
    pack,
    unpack,
)
from skerry.formats.codec import dequantize_with
from tests.blocks import act_order, random_grouped, random_stored


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_decodes_as_the_gguf_package_does(name):
    format, kind = GGUF_FORMATS[name], gguf.GGMLQuantizationType[name]
    assert (format.block, format.block_bytes) == gguf.GGML_QUANT_SIZES[kind]
    stored = random_stored(format, 7, 512, np.random.default_rng(0))
    np.testing.assert_array_equal(dequantize(format, stored), gguf.dequantize(stored, kind))
    np.testing.assert_array_equal(dequantize_with(torch, format, torch.tensor(stored)), gguf.dequantize(stored, kind))


@pytest.mark.parametrize("format", [f for f in GGUF_FORMATS.values() if f.block > 1], ids=lambda format: format.name)
def test_blocks_have_a_shape_that_the_kernels_take(format):
    assert (format.block, format.sub_block) in ((32, 32), (256, 16), (256, 32))


def test_type_numbers_are_those_of_the_gguf_package():
    assert all(gguf.GGMLQuantizationType(number).name == format.name for number, format in GGUF_TYPES.items())


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_any_bytes_in_any_shape_decode_as_the_gguf_package_does(name):
    """Scales here are also subnormal, infinite and NaN, and whole blocks have every bit set or none."""
    format, rng = GGUF_FORMATS[name], np.random.default_rng(2)
    for _ in range(12):
        shape = (*rng.integers(1, 4, rng.integers(3)), rng.integers(1, 6) * format.block_bytes)
        edges = rng.choice(np.uint8([0x00, 0x01, 0x7C, 0x80, 0xFC, 0xFF]), shape)
        for stored in (rng.integers(0, 256, shape, np.uint8), edges, np.full(shape, edges.flat[0])):
            with np.errstate(all="ignore"):
                ours, theirs = dequantize(format, stored), gguf.dequantize(stored, gguf.GGMLQuantizationType[name])
            np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("element", ["int2", "int3", "int4", "int8", "e4m3"])
def test_grouped_rows_of_any_width_and_group(element):
    rng = np.random.default_rng(3)
    for seed in range(40):
        columns, group = rng.integers(1, 200, 2).tolist()
        order, zero_points = act_order(columns, group, seed) if seed % 2 else None, element != "e4m3" and seed % 4 > 1
        format = GroupedFormat(element, columns, group, (F16, BF16, F32)[seed % 3], zero_points, order)
        stored, expected = random_grouped(format, rng.integers(1, 5), rng)
        np.testing.assert_array_equal(dequantize(format, stored), expected.astype(np.float32))


@pytest.mark.parametrize(
    "format",
    [
        GroupedFormat("int2", 100, 16, F16, zero_points=True),
        GroupedFormat("int3", 301, 48, BF16, zero_points=True, column_groups=act_order(301, 48, 0)),
        GroupedFormat("int4", 96, 128, F32),
        GroupedFormat("int8", 33, 7, F32, zero_points=True),
        GroupedFormat("e4m3", 301, 128, F32),
    ],
    ids=lambda format: format.name,
)
def test_grouped_rows_decode_to_scale_times_level(format):
    stored, expected = random_grouped(format, 7, np.random.default_rng(0))
    np.testing.assert_array_equal(dequantize(format, stored), expected.astype(np.float32))
    np.testing.assert_array_equal(dequantize_with(torch, format, torch.tensor(stored)), expected.astype(np.float32))


def test_every_e4m3_code_is_what_torch_makes_of_it():
    format, codes = GroupedFormat("e4m3", 256, 256, F32), np.arange(256, dtype=np.uint8)[None]
    values = dequantize(format, grouped_rows(format, codes, np.ones(1, np.float32)))
    np.testing.assert_array_equal(values, torch.tensor(codes).view(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("name", [name for name, format in GGUF_FORMATS.items() if isinstance(format, BlockFormat)])
def test_packing_restores_every_bit(name):
    format = GGUF_FORMATS[name]
    stored = random_stored(format, 7, 512, np.random.default_rng(1))
    np.testing.assert_array_equal(pack(format, unpack(format, stored)).reshape(stored.shape), stored)


def test_names_ignore_case_and_unknown_ones_are_refused():
    assert format_named("q4_k") is FORMATS["Q4_K"]
    with pytest.raises(SkerryError, match=r"TQ1_0.*Q4_K"):
        format_named("TQ1_0")
