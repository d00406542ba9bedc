"""Formats that cannot be written must still pass through derived parts, the torch backend and the encoder."""

import gguf
import numpy as np
import pytest
import torch

from skerry.backends.torch.weights import TorchWeights
from skerry.errors import SkerryError
from skerry.formats import F16, F32, FORMATS, GGUF_FORMATS, MXFP4, GroupedFormat, dequantize
from skerry.quantization.encoder import Encoder, UnstorableError
from skerry.quantization.rounding.pieces import cut
from skerry.weights import picked_rows, transposed
from tests.blocks import act_order, random_grouped, random_stored, stacked
from tests.cpu.harness import Store


@pytest.fixture
def unlike_experts(tmp_path):
    """A weight whose experts differ in bits and in act-order, and its values."""
    store, rng = Store(tmp_path), np.random.default_rng(0)
    formats = [GroupedFormat(f"int{bits}", 96, 16, F16, True, act_order(96, 16, bits)) for bits in (2, 3, 4)]
    stored, values = zip(*(random_grouped(format, 5, rng) for format in formats), strict=True)
    return stacked(list(map(store.stored, formats, stored))), np.array(values, np.float32)


def test_each_expert_decodes_in_its_own_format(unlike_experts):
    weight, values = unlike_experts
    np.testing.assert_array_equal(weight.floats(), values)
    for index in [(), (1,), (2, slice(1, 3)), (torch.tensor([2, 0]),)]:
        np.testing.assert_array_equal(TorchWeights().floats(weight, index), torch.tensor(values)[index])
    encoded = np.concatenate([piece.encode() for piece in cut(weight, F32, 1)])
    np.testing.assert_array_equal(encoded.view(np.float32), values.reshape(-1, 96))


def test_derived_parts_keep_the_act_order(unlike_experts):
    weight, values = unlike_experts
    picked, turned = picked_rows(weight.parts[1], np.array([4, 1])), transposed(weight.parts[1])
    np.testing.assert_array_equal(dequantize(picked.format, picked.rows(0, 2)), values[1, [4, 1]])
    np.testing.assert_array_equal(dequantize(turned.format, turned.rows(0, 96)), values[1].T.astype(np.float16))


@pytest.mark.parametrize("name", sorted(GGUF_FORMATS.keys() - FORMATS.keys()))
def test_read_only_blocks_are_copied_or_converted_and_never_made(name):
    format = GGUF_FORMATS[name]
    stored = random_stored(format, 3, 256, np.random.default_rng(0))
    np.testing.assert_array_equal(Encoder(format, format)(stored), stored)
    expected = gguf.dequantize(stored, gguf.GGMLQuantizationType[name])
    np.testing.assert_array_equal(Encoder(format, F32)(stored).view(np.float32), expected)
    with pytest.raises(UnstorableError, match="NaN"):
        Encoder(format, format)(np.full_like(stored, 0xFF))
    with pytest.raises(SkerryError, match=f"{name} can be read but not written"):
        Encoder(F32, format)


def test_mxfp4_scales_span_all_of_e8m0():
    stored = np.full((250, MXFP4.block_bytes), 0x71, np.uint8)
    stored[:, 0] = np.arange(250)
    np.testing.assert_array_equal(dequantize(MXFP4, stored), gguf.dequantize(stored, gguf.GGMLQuantizationType.MXFP4))
