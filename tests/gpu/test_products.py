"""Decoding and products, against the torch backend."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from skerry.backends.triton.packing import pack
from skerry.executor import Chunk
from skerry.formats import FORMATS, GridFormat
from skerry.layers.decoder import Embedding
from skerry.ops import Activation, ExpertGroups, Routes, Routing
from tests.gpu.comparison import DEVICE, FLOAT16, FLOAT32, Backends, activations, assert_close, cases

WITH_KERNELS = [name for name, format in FORMATS.items() if not isinstance(format, GridFormat)]


def tolerance(tokens):
    return FLOAT32 if tokens <= 4 else FLOAT16


@pytest.mark.parametrize("name", WITH_KERNELS)
def test_every_format_decodes_to_the_reference_and_stays_small(weights, name):
    table = weights.weight(name, 64, 512)
    chunks = [Chunk([37, 2], 0, [0], 0)]
    ours, reference = Backends(Embedding(table)).both(lambda ops: ops.embed(table, 3.0), chunks)
    torch.testing.assert_close(ours, reference, rtol=1e-6, atol=1e-7)
    assert sum(array.nbytes for array in pack(table, DEVICE)[1:] if array is not None) <= 1.04 * table.nbytes


@pytest.mark.parametrize(
    ("name", "rows", "columns", "tokens"),
    cases(
        [("Q4_K", 40, 512, 2), ("Q6_K", 40, 256, 19), ("Q5_0", 35, 576, 1), ("Q8_0", 131, 96, 70), ("BF16", 9, 50, 5)],
        [(name, 1000, 2304, tokens) for name in WITH_KERNELS for tokens in (1, 150)]
        + [("Q5_1", 49155, 576, 1), ("Q8_0", 49155, 896, 200), ("IQ4_NL", 896, 1408, 9), ("F16", 77, 1001, 3)],
    ),
)
def test_linear(weights, name, rows, columns, tokens):
    linear, x = weights.linear(name, rows, columns, bias=True, scale=0.3), activations(tokens, columns)
    (ours,), (reference,) = Backends(linear).both(lambda ops: ops.linear(x, linear))
    assert_close(ours, reference, tolerance(tokens))


@pytest.mark.parametrize("tokens", [1, 6])
def test_fused_products_each_have_their_own_format_and_height(weights, tokens):
    linears = (
        weights.linear("Q2_K", 130, 256),
        weights.linear("F32", 7, 256, bias=True),
        weights.linear("Q4_1", 33, 256),
    )
    x = activations(tokens, 256)
    for ours, reference in zip(*Backends(*linears).both(lambda ops: ops.linear(x, *linears)), strict=True):
        assert_close(ours, reference, tolerance(tokens))


@pytest.mark.parametrize("tokens", [4, 8])
@pytest.mark.filterwarnings("ignore:overflow encountered in exp")  # the interpreter, in a sigmoid that comes to 0
def test_huge_tiny_and_zero_activations(weights, tokens):
    feedforward, x = weights.feedforward(("Q8_0", "Q4_0", "Q5_0"), 32, 32), activations(tokens, 32)
    x[0] *= 1e5
    x[1, 3] = 1e5
    x[2] *= 1e-6
    x[3] = 0
    assert_close(*Backends(feedforward).both(lambda ops: ops.feedforward(x, feedforward)), 2 * tolerance(tokens))


def test_experts_stored_one_by_one_equal_a_stack(weights):
    parts = tuple(weights.weight("Q5_K", 40, 256).parts[0] for _ in range(3))
    separate = replace(weights.weight("Q5_K", 3, 40, 256), parts=parts)
    path = weights.folder / "stack"
    np.stack([part.rows(0, 40) for part in parts]).tofile(path)
    stacked = replace(separate, parts=(replace(parts[0], shape=separate.shape, path=path, offset=0),))
    for one, other in zip(pack(separate, DEVICE)[1:4], pack(stacked, DEVICE)[1:4], strict=True):
        assert torch.equal(one, other)


@pytest.mark.parametrize(
    ("names", "experts", "active", "inner", "width", "tokens"),
    cases(
        [(("Q4_0", "Q8_0", "Q5_1"), 3, 2, 32, 64, 1), (("Q4_0", "Q4_0", "F16"), 5, 2, 40, 32, 37)],
        [(("Q4_K", "Q4_K", "Q6_K"), 128, 8, 768, 2048, tokens) for tokens in (1, 20, 100, 700, 2048)]
        + [(("Q3_K", "IQ4_XS", "Q5_0"), 60, 6, 1408, 2048, tokens) for tokens in (3, 300)],
    ),
)
def test_experts(weights, names, experts, active, inner, width, tokens):
    feedforward, x = weights.feedforward(names, experts, inner, width, bias=True), activations(tokens, width)
    logits = activations(tokens, experts, seed=1)
    logits[:, 0], logits[:, 1] = -9, 3  # one expert is idle and one is crowded
    largest, chosen = logits.topk(active)
    routes = Routes(Routing(experts, active), chosen.int(), largest.softmax(-1))
    assert_close(*Backends(feedforward).both(lambda ops: ops.experts(x, routes, feedforward)), tolerance(tokens))


@pytest.mark.parametrize(("experts", "active"), cases([(5, 5), (60, 4)], [(128, 8), (512, 10), (8, 1)]))
def test_routing_breaks_ties_towards_the_lower_index(experts, active):
    logits = activations(4, experts).round()
    logits[0] = 0
    logits[1] *= 1e5
    ours, reference = Backends().both(lambda ops: ops.route(logits, Routing(experts, active)))
    assert torch.equal(ours.experts, reference.experts)
    assert_close(ours.weights, reference.weights, FLOAT32)


@pytest.mark.parametrize(
    ("routing", "biased"),
    [
        (Routing(7, 3, normalize=False, scale=16), False),
        (Routing(12, 3, "sigmoid", scale=2.5), True),
        (Routing(160, 6, normalize=False, groups=ExpertGroups(8, 3, 1)), False),
        (Routing(256, 8, "sigmoid", groups=ExpertGroups(8, 4, 2)), True),
        (Routing(15, 4, "sigmoid", normalize=False, groups=ExpertGroups(5, 2, 2)), False),
    ],
)
def test_every_form_of_routing(weights, routing, biased):
    routing = replace(routing, bias=weights.stored(["F32"], routing.experts) if biased else None)
    logits = activations(4, routing.experts)
    logits[0] = 0
    ours, reference = Backends().both(lambda ops: ops.route(logits, routing))
    assert torch.equal(ours.experts, reference.experts)
    assert_close(ours.weights, reference.weights, FLOAT32)


@pytest.mark.parametrize("tokens", [1, 6])
def test_a_clamped_activation(weights, tokens):
    feedforward = replace(weights.feedforward(("F16",) * 3, 32, 32), activation=Activation(1.702, 0.2, 1.0))
    x = activations(tokens, 32)
    assert_close(*Backends(feedforward).both(lambda ops: ops.feedforward(x, feedforward)), tolerance(tokens))


@pytest.mark.parametrize("routing", [Routing(6, 3), Routing(6, 3, "sigmoid", groups=ExpertGroups(3, 2, 2))])
def test_nan_logits_still_choose_experts_that_exist(routing):
    ours, _ = Backends().both(lambda ops: ops.route(activations(1, 6) * np.nan, routing))
    assert ours.experts.tolist() == [[0, 1, 2]]
