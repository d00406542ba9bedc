import numpy as np
import pytest
import torch

from skerry.formats import BF16, F16, F32, GGUF_FORMATS, MXFP4, FloatFormat, GroupedFormat, dequantize
from skerry.quantization.tuning.quantizer import FakeQuantizer
from tests.blocks import random_stored

TUNABLE = [format for format in GGUF_FORMATS.values() if not isinstance(format, FloatFormat) and format != MXFP4] + [
    GroupedFormat("int2", 512, 128, F16),
    GroupedFormat("int3", 100, 32, BF16, zero_points=True),  # the last group is short
    GroupedFormat("int4", 512, 64, F16, zero_points=True),
    GroupedFormat("int8", 512, 512, F32),
    GroupedFormat("e4m3", 512, 128, F32),
]
each_format = pytest.mark.parametrize("format", TUNABLE, ids=lambda format: format.name)


def quantizer_for(format):
    stored = random_stored(format, 6, getattr(format, "columns", 512), np.random.default_rng(0))
    start = torch.tensor(dequantize(format, stored))
    values = torch.empty(2, 3, start.shape[1], requires_grad=True)
    return FakeQuantizer(format, stored, values, slab_weights=4 * start.shape[1]), stored, start.view_as(values), values


@each_format
def test_untouched_rows_come_back_as_they_were(format):
    quantizer, stored, start, values = quantizer_for(format)
    torch.testing.assert_close(values, start, rtol=1e-5, atol=1e-5)
    np.testing.assert_array_equal(quantizer.stored(), stored)


@each_format
def test_descent_lowers_the_error_of_what_is_stored(format):
    quantizer, _, start, values = quantizer_for(format)
    for _ in range(5):
        (values - 1.2 * start).square().sum().backward()
        quantizer.descend(0.015)
    stored = torch.tensor(dequantize(format, quantizer.stored())).view_as(values)
    torch.testing.assert_close(values, stored, rtol=1e-5, atol=1e-5)
    assert (stored - 1.2 * start).norm() < 0.7 * (0.2 * start).norm()


@pytest.mark.parametrize("name", ["Q2_K", "Q6_K", "Q4_0", "Q5_1", "IQ4_XS", "W3A16_G32"])
def test_offsets_move_codes_against_the_gradient_whatever_the_sign_of_the_scale(name):
    format = next(format for format in TUNABLE if format.name == name)
    quantizer, _, start, values = quantizer_for(format)
    gradient = torch.randn(values.shape, generator=torch.Generator().manual_seed(0)).sign()
    for step in range(10):
        values.grad = gradient * torch.tensor([1, (-1) ** step]).view(2, 1, 1)  # the second matrix's is noise
        quantizer.descend(0)

    def moves(compliance):
        quantizer.round_offsets(compliance)
        stored = torch.tensor(dequantize(format, quantizer.stored())).view_as(values)
        torch.testing.assert_close(values, stored, rtol=1e-5, atol=1e-5)
        return (stored - start) * gradient

    steady, noisy = moves(1e3)
    assert steady.max() <= 0
    assert (steady < 0).float().mean() > 0.6
    assert not noisy.any()
    assert not moves(1e-9).any()
