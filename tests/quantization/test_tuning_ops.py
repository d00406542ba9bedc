"""The grouped operations against the reference backend, which tests/models holds to transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from skerry.backends.torch.ops import TorchOps
from skerry.backends.torch.weights import TorchWeights
from skerry.formats import InputRounding
from skerry.layers.rebuilding import with_weights
from skerry.quantization.tuning.ops import GroupedOps, _grouped_product
from skerry.quantization.tuning.placed import PlacedMatrices
from skerry.weights.parts import picked_rows
from tests.models import conftest
from tests.models.running import TOKENS, load
from tests.quantization.tuning_support import rounded_plainly

tiny = conftest.tiny


def placed(block, devices, monkeypatch, dtype=torch.float32):
    monkeypatch.setattr("skerry.quantization.tuning.placed.product_type", lambda devices: dtype)
    matrices = PlacedMatrices([torch.device("cpu")] * devices)
    matrices.place_rest(block)
    return matrices


def random_state(decoder, tokens):
    return torch.randn(tokens, decoder.state_width, generator=torch.Generator().manual_seed(0), requires_grad=True)


@pytest.mark.parametrize(
    ("variant", "devices", "lengths"),
    [
        ("granite", 1, (37, 20)),
        ("granite", 9, (1,)),  # more devices than experts, and most of them idle
        ("gpt-oss", 2, (37, 20)),
        ("deepseek-v3", 3, (37, 20)),
        ("kimi-linear", 2, (37, 1)),
        ("qwen4-exp", 2, (37, 1)),
    ],
)
def test_outputs_and_gradients_are_those_of_the_loop(tiny, monkeypatch, variant, devices, lengths):
    decoder = load(tiny(variant).folder).decoder
    for block in decoder.blocks:
        matrices, weights, x = placed(block, devices, monkeypatch), TorchWeights(), random_state(decoder, sum(lengths))
        for weight, shards in matrices.shards.items():
            assert len(shards) == (min(devices, weight.shape[0]) if weight.role == "expert" else 1)
            weights.substitute(weight, torch.cat([shard.requires_grad_() for shard in shards]))
        grouped = GroupedOps(matrices, [TOKENS[:length] for length in lengths])
        leaves = [x, *(shard for shards in matrices.shards.values() for shard in shards)]
        results = []
        for ops in (grouped, TorchOps(weights, grouped.chunks)):
            y = block.forward(ops, x)
            results.append((y, *torch.autograd.grad(y.sin().sum(), leaves, materialize_grads=True)))
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_bfloat16_products_stay_near_float32(tiny, monkeypatch):
    decoder = load(tiny("gpt-oss").folder).decoder
    layer, x = decoder.blocks[0].feedforward, random_state(decoder, 40)
    grouped = GroupedOps(placed(layer, 2, monkeypatch, torch.bfloat16), [TOKENS[:40]])
    actual, expected = layer.forward(grouped, x), layer.forward(TorchOps(TorchWeights(), grouped.chunks), x)
    assert (actual - expected).norm() < 0.02 * expected.norm()


def test_each_expert_rounds_its_inputs_with_its_own_scale_and_passes_gradients(tiny, monkeypatch):
    decoder = load(tiny("granite").folder).decoder

    def with_input_scales(weight):
        rows = np.arange(weight.shape[0] * weight.shape[1]).reshape(weight.shape[:2])
        roundings = [InputRounding(static=lambda index=index: (0.05 * (1 + index), 0)) for index in range(len(rows))]
        formats = [replace(weight.format, input_rounding=rounding) for rounding in roundings]
        parts = (replace(picked_rows(weight.parts[0], own), format=f) for own, f in zip(rows, formats, strict=True))
        return replace(weight, parts=tuple(parts))

    rounded = {source: with_input_scales(w) for source, w in rounded_plainly(decoder).items() if w.role == "expert"}
    layer, x = with_weights(decoder.blocks[0].feedforward, rounded), random_state(decoder, 9)
    matrices = placed(layer, 2, monkeypatch)
    grouped, gate = GroupedOps(matrices, [TOKENS[:9]]), matrices.shards[layer.experts.gate.weight][1].requires_grad_()
    actual = layer.forward(grouped, x)
    torch.testing.assert_close(actual, layer.forward(TorchOps(TorchWeights(), grouped.chunks), x), rtol=0, atol=1e-3)
    assert torch.autograd.grad(actual.sum(), gate)[0].any()


def test_widths_that_are_not_aligned():
    rows, matrices = torch.arange(35.0).view(5, 7), torch.arange(63.0).view(3, 3, 7)
    expected = torch.cat((rows[:2] @ matrices[0].T, rows[2:] @ matrices[2].T))
    torch.testing.assert_close(_grouped_product(rows, matrices, torch.tensor([2, 2, 5], dtype=torch.int32)), expected)
