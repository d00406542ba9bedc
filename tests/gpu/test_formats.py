"""The formats that are only read, with kernels or through torch, and records that the kernels do not know."""

from dataclasses import dataclass, replace

import pytest
import torch

from skerry.backends.triton import coverage
from skerry.executor import Chunk
from skerry.formats import BF16, F16, F32, GGUF_FORMATS, GridFormat, GroupedFormat, InputRounding
from skerry.layers.decoder import Embedding
from skerry.ops import Activation, Feedforward, Linear, Routes, Routing
from tests.blocks import act_order
from tests.gpu.comparison import DEVICE, FLOAT16, FLOAT32, ON_GPU, Backends, activations, assert_close, cases

COLUMNS = 2080 if ON_GPU else 160


def grouped(element, group, scale, **options):
    return lambda expert: GroupedFormat(element, COLUMNS, group, scale, **options)


# Each gives an expert's format.
WITH_KERNELS = {
    "MXFP4": lambda expert: "MXFP4",
    "int2": grouped("int2", 32, F16, zero_points=True),
    "int3": grouped("int3", 64, BF16, zero_points=True),
    "int4": grouped("int4", 128, F32),
    "int8": grouped("int8", COLUMNS, F16),
    "fp8": grouped("e4m3", 128, F32),
    "act-order": lambda expert: GroupedFormat("int4", COLUMNS, 64, F16, True, act_order(COLUMNS, 64, expert)),
    "a8-symmetric": grouped("int8", COLUMNS, BF16, input_rounding=InputRounding()),
    "a8-asymmetric": grouped("int8", COLUMNS, BF16, input_rounding=InputRounding(symmetric=False)),
    "a8-static": lambda expert: GroupedFormat(
        "int8", COLUMNS, COLUMNS, F32, input_rounding=InputRounding(static=lambda: (0.02 + expert / 9, 5 - expert))
    ),
}


@pytest.mark.parametrize("name", WITH_KERNELS)
def test_decoding_and_products(weights, name):
    weight = weights.stored([WITH_KERNELS[name](0)], 40, COLUMNS)
    linear, chunks = Linear(weight), [Chunk([37], 0, [0], 0)]
    backends = Backends(Embedding(weight), linear)
    torch.testing.assert_close(*backends.both(lambda ops: ops.embed(weight, 1.0), chunks), rtol=1e-5, atol=1e-7)
    # On a GPU, torch divides by multiplying, which can round a token's largest value the other way.
    exact = FLOAT16 if ON_GPU and name.endswith("symmetric") else FLOAT32
    for tokens in cases([1], [9, 150]):
        x = activations(tokens, COLUMNS)
        (ours,), (reference,) = backends.both(lambda ops, x=x: ops.linear(x, linear))
        assert_close(ours, reference, exact if tokens == 1 else FLOAT16)


def run_experts(weights, formats, columns, tokens, through_torch=(), activation=None):
    gate, up = (Linear(weights.stored(formats[at : at + 2], 2, 32, columns)) for at in (0, 2))
    experts = Feedforward(gate, up, weights.linear("F16", 2, columns, 32), activation or Activation())
    x, choices = activations(tokens, columns), torch.tensor([[1, 0]] * tokens, dtype=torch.int32, device=DEVICE)
    routes, backends = Routes(Routing(2, 2), choices, activations(tokens, 2, seed=1)), Backends(experts)
    assert_close(*backends.both(lambda ops: ops.experts(x, routes, experts), None, through_torch), 2 * FLOAT16)
    return backends.resident


@pytest.mark.parametrize("tokens", cases([2], [1, 200]))
@pytest.mark.parametrize("name", cases(["act-order", "a8-static"], ["MXFP4", "fp8", "int3"]))
@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
def test_each_expert_and_projection_takes_its_input_in_its_own_way(weights, name, tokens):
    run_experts(weights, [WITH_KERNELS[name](index) for index in range(4)], COLUMNS, tokens)


@pytest.mark.parametrize("name", [name for name, format in GGUF_FORMATS.items() if isinstance(format, GridFormat)])
def test_grids_go_through_torch(weights, name):
    linear, x = Linear(weights.stored([name], 5, 256)), activations(2, 256)
    (ours,), (reference,) = Backends(linear).both(lambda ops: ops.linear(x, linear), through_torch=["linear"])
    assert_close(ours, reference, FLOAT32)


@pytest.mark.parametrize("formats", [["Q4_0", "Q8_0"] * 2, [GroupedFormat("int4", 32, 16, F16)] * 4])
def test_unlike_experts_and_narrow_groups_go_through_torch_without_a_second_copy(weights, formats):
    resident = run_experts(weights, formats, 32, 2, ["experts"])
    assert len(resident.packed) == 1
    assert not resident.packed.keys() & resident.shared_weights._packed.keys()


def test_a_field_that_the_kernels_do_not_know_goes_through_torch_unless_it_has_its_default(weights, monkeypatch):
    monkeypatch.setattr(coverage, "_HONOURED", coverage._HONOURED | {Activation: "sharpness limit"})
    assert coverage.covered(Activation(sharpness=2.0))
    formats = [GroupedFormat("int4", 64, 32, F16, True, act_order(64, 32, seed)) for seed in range(4)]
    assert not run_experts(weights, formats, 64, 1, ["experts"], Activation(up_offset=1.0)).shared_weights._packed


def test_a_record_that_the_kernels_do_not_know_is_not_covered(weights):
    @dataclass(frozen=True)
    class Cubic(Activation):
        pass

    feedforward = weights.feedforward(("F16",) * 3, 32, 32)
    assert Backends(feedforward).resident.covers(feedforward)
    assert not Backends(feedforward).resident.covers(replace(feedforward, activation=Cubic()))
