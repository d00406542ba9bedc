"""What grouping gains in a tuning step of one layer's experts, over a loop that takes one expert at a time.

    python -m benchmarks.tuning.experts MODEL [--tokens 1024] [--threads N]

The loop differentiates each expert's fake quantization with autograd, and multiplies in the same number format.
"""

import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from benchmarks import argument_parser
from skerry.backends.torch.ops.products import activated
from skerry.checkpoints import open_checkpoint
from skerry.formats import F16, GroupedFormat
from skerry.layers.decoder import find
from skerry.layers.feedforward import RoutedExperts
from skerry.machine import default_threads
from skerry.models import build_model
from skerry.ops import Routes
from skerry.quantization.rounding import round_matrix
from skerry.quantization.tuning.forms import read_form
from skerry.quantization.tuning.ops import GroupedOps
from skerry.quantization.tuning.placed import PlacedMatrices
from skerry.quantization.tuning.quantizer import FakeQuantizer


def fastest(work: Callable[[], object]) -> float:
    def seconds() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return min(seconds() for _ in range(4))


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--threads", type=int, default=default_threads())
    given = parser.parse_args()
    torch.set_num_threads(given.threads)

    layer = find(build_model(open_checkpoint(given.model)).decoder, RoutedExperts)[0]
    weights = [linear.weight for linear in (layer.experts.gate, layer.experts.up, layer.experts.down)]
    matrices, quantizers, parameters = PlacedMatrices([torch.device("cpu")]), [], []
    for weight in weights:
        format = GroupedFormat("int4", weight.shape[-1], 32 if weight.shape[-1] % 128 else 128, F16)
        stored = round_matrix(weight.floats().reshape(-1, format.columns), format, None)
        ((_, values),) = matrices.allocate(weight)
        quantizers.append(FakeQuantizer(format, stored, values.requires_grad_()))
        forms = [read_form(format, rows, values.device) for rows in np.split(stored, len(values))]
        parameters.append([(form.codes.requires_grad_(), form.d.requires_grad_()) for form in forms])
    matrices.place_rest(layer)
    ops = GroupedOps(matrices, [[0] * given.tokens])

    def routed() -> tuple[Tensor, Routes[Tensor]]:
        x = torch.randn(given.tokens, weights[0].shape[-1], requires_grad=True)
        return x, ops.route(ops.linear(x, layer.router)[0], layer.routing)

    def fake_quantized(codes: Tensor, scales: Tensor) -> Tensor:
        return ((codes + (codes.round() - codes).detach() - 8) * scales).flatten(1).to(values.dtype)

    def loop(matrices_of: Callable[[int], list[Tensor]]) -> None:
        x, routes = routed()
        total = torch.zeros_like(x)
        for expert in routes.experts.unique().tolist():
            tokens, ranks = torch.where(routes.experts == expert)
            rows, (gate, up, down) = x[tokens].to(values.dtype), matrices_of(expert)
            outputs = activated(rows @ gate.T, rows @ up.T, layer.experts.activation) @ down.T
            total.index_add_(0, tokens, outputs * routes.weights[tokens, ranks, None])
        total.square().sum().backward()

    def looped_step() -> None:
        loop(lambda expert: [fake_quantized(*each[expert]) for each in parameters])
        for parameter in (parameter for each in parameters for pair in each for parameter in pair):
            if parameter.grad is not None:
                parameter.data.sub_(parameter.grad.sign_(), alpha=1e-6)
                parameter.grad = None

    def looped_products() -> None:
        loop(lambda expert: [matrices.shards[weight][0][expert].detach().requires_grad_() for weight in weights])

    def grouped_products() -> None:
        for weight in weights:
            matrices.shards[weight][0].grad = None
        ops.experts(*routed(), layer.experts).square().sum().backward()

    def grouped_step() -> None:
        grouped_products()
        for quantizer in quantizers:
            quantizer.descend(1e-3)

    for name, pair in {"products": (looped_products, grouped_products), "step": (looped_step, grouped_step)}.items():
        looped, grouped = map(fastest, pair)
        print(f"{name}: loop {looped:.3f} s, grouped {grouped:.3f} s, gain {looped / grouped:.2f}")


if __name__ == "__main__":
    main()
