"""The operations that have Triton kernels. The rest are the torch backend's."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from skerry.backends.torch.ops import TorchOps
from skerry.backends.torch.weights import TorchWeights
from skerry.backends.triton.kernels import attention, decoding, products, rows
from skerry.backends.triton.kernels.routing import Assignment, assign, route
from skerry.backends.triton.resident import Resident
from skerry.backends.triton.step import Step
from skerry.executor import Chunk
from skerry.ops import Feedforward, Heads, Linear, Norm, Routes, Routing
from skerry.weights import Weight


class TritonOps(TorchOps):
    """None of these waits for the device or reads the chunks, except `on_host`, so a step can be recorded."""

    def __init__(self, weights: TorchWeights, chunks: Sequence[Chunk], resident: Resident, step: Step) -> None:
        super().__init__(weights, chunks)
        self.resident = resident
        self.step = step
        self.used_host = False
        self._expected_norm: Norm | None = None
        self._last_sum: tuple[Tensor, Tensor] | None = None  # before and after the expected norm

    def embed(self, table: Weight, scale: float) -> Tensor:
        return decoding.embed(self.resident.packed[table], self.step.tokens, float(scale))

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if norm == self._expected_norm and self._last_sum and self._last_sum[0] is x:
            normed = self._last_sum[1]
        else:
            normed = rows.add_and_norm(rows.Sum(x[:, None]), self.resident.gains[norm])[1]
        self._expected_norm, self._last_sum = self.resident.next_norm.get(norm), None
        return normed

    def add(self, x: Tensor, branch: Tensor, scale: float) -> Tensor:
        """A sum nearly always goes to the model's next norm, so the same kernel works that out as well."""
        parts = rows.Sum(branch[:, None], base=x, scale=float(scale))
        self._last_sum = rows.add_and_norm(parts, self._gain(self._expected_norm))
        return self._last_sum[0]

    def linear(self, x: Tensor, *linears: Linear) -> tuple[Tensor, ...]:
        return products.multiply(x, [self.resident.projections[linear] for linear in linears], self.resident.processors)

    def feedforward(self, x: Tensor, feedforward: Feedforward) -> Tensor:
        return self._feed(x, feedforward, None)

    def route(self, logits: Tensor, routing: Routing) -> Routes[Tensor]:
        return Routes(routing, *route(logits, routing))

    def experts(self, x: Tensor, routes: Routes[Tensor], experts: Feedforward) -> Tensor:
        results = self._feed(x, experts, assign(routes.experts, routes.routing.experts))
        return rows.add_and_norm(rows.Sum(results.unflatten(0, routes.weights.shape), routes.weights))[0]

    def rotate_and_cache(self, queries: Tensor, keys: Tensor, values: Tensor, heads: Heads) -> Tensor:
        cache, turn = self.resident.caches[heads.cache], self.resident.turns[heads.rotation]
        gains = self._gain(heads.query_norm), self._gain(heads.key_norm)
        return attention.rotate_and_cache((queries, keys, values), cache, self.step, heads, gains, turn)

    def attend(self, queries: Tensor, heads: Heads) -> Tensor:
        return attention.attend(queries, self.resident.caches[heads.cache], self.step, heads, self.resident.processors)

    def outputs(self, x: Tensor) -> Tensor:
        return x if len(self.step.outputs) == len(x) else x.index_select(0, self.step.outputs)

    def on_host(self, x: Tensor, function: Callable[[np.ndarray], np.ndarray]) -> Tensor:
        self.used_host = True
        return super().on_host(x, function).contiguous()

    def _gain(self, norm: Norm | None) -> rows.Gain | None:
        return self.resident.gains[norm] if norm else None

    def _feed(self, x: Tensor, parts: Feedforward, assignment: Assignment | None) -> Tensor:
        gate, up, down = (self.resident.projections[linear] for linear in (parts.gate, parts.up, parts.down))
        (inner,) = products.multiply(x, (gate, up), self.resident.processors, assignment, gated=True)
        return products.multiply(inner, (down,), self.resident.processors, assignment)[0]
