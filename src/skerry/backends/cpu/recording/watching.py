"""A recorder that shows Python the input of every product, which is what calibration learns from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from skerry.backends.cpu.kernels.matmul import Group
from skerry.backends.cpu.program import HostCall
from skerry.backends.cpu.recording import Recorder
from skerry.backends.cpu.recording.handles import Tensor
from skerry.ops import Activation, Feedforward, Linear, Routes
from skerry.weights import Weight


@dataclass(frozen=True)
class ProductInput:
    """A step's input to some weights. The last four fields have an entry for each time that a matrix meets a row."""

    weights: tuple[Weight, ...]
    values: np.ndarray  # float32 [rows, columns]
    is_shared: bool  # whether a column means the same to every matrix, as it does not inside experts or heads
    rows: np.ndarray
    matrices: np.ndarray  # the expert or head, and otherwise 0
    tokens: np.ndarray  # by their place in the step
    shares: np.ndarray  # the router's weight, and otherwise 1


class WatchingRecorder(Recorder):
    def __init__(self, watch: Callable[[ProductInput], None], *recorder: Any) -> None:
        super().__init__(*recorder)
        self._watch = watch
        self._routes: Routes[Tensor] | None = None

    def experts(self, x: Tensor, routes: Routes[Tensor], experts: Feedforward) -> Tensor:
        self._routes = routes
        result = super().experts(x, routes, experts)
        self._routes = None
        return result

    def _multiply(
        self,
        x: Tensor,
        input_rows: np.ndarray,
        linears: Sequence[Linear],
        outputs: Sequence[Tensor],
        gated: Activation | None,
    ) -> None:
        source, met, step = self._plain(x), outputs[0].rows, self._step
        weights, is_shared = tuple(linear.weight for linear in linears), x.rows in (step.tokens, step.outputs)
        if is_shared:
            self._slot_tokens = input_rows  # the experts' second product has their first one's order
        watch, routes, slot_tokens = self._watch, self._routes, self._slot_tokens  # `show` must not keep `self` alive
        choices = (self._plain(routes.experts), self._plain(routes.weights)) if routes else ()

        def show() -> None:
            groups, count = met.groups[: met.group_count[0]], int(met.count[0])
            matrices = np.repeat(*(groups[:, Group.names.index(name)] for name in ("expert", "count")))
            tokens, shares = np.arange(count) % step.tokens.count[0], np.ones(count, np.float32)
            if routes:
                tokens = slot_tokens[:count].copy()
                chosen, weighed = (buffer.array(routes.routing.active)[tokens] for buffer in choices)
                shares = (weighed * (chosen == matrices[:, None])).sum(1)
            values = source.array(x.width).copy()
            watch(ProductInput(weights, values, is_shared, input_rows[:count].copy(), matrices, tokens, shares))

        self._calls.append(HostCall(show, (source, *choices)))
        super()._multiply(x, input_rows, linears, outputs, gated)
