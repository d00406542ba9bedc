"""Records routing and the experts' grouped products."""

from dataclasses import replace

import numpy as np

from skerry.backends.cpu.descriptor import RowSet, counter
from skerry.backends.cpu.kernels.routing import Route, Sort, most_groups, route, sort_by_expert
from skerry.backends.cpu.program import Arguments, Buffer, Call
from skerry.backends.cpu.recording.handles import RowPass, Tensor
from skerry.backends.cpu.recording.labels import ROUTER
from skerry.backends.cpu.recording.products import ProductRecorder
from skerry.backends.cpu.vector import compile_kernel
from skerry.ops import Feedforward, Routes, Routing


class ExpertRecorder(ProductRecorder):
    def route(self, logits: Tensor, routing: Routing) -> Routes[Tensor]:
        experts, weights = self._new(logits.rows, routing.active, np.int32), self._new(logits.rows, routing.active)
        arguments = Arguments(
            Route,
            logits=self._plain(logits),
            bias=routing.bias.floats() if routing.bias else 0,
            experts=self._plain(experts),
            weights=self._plain(weights),
        )
        kernel = compile_kernel(self._isa, route, replace(routing, bias=None), routing.bias is not None)
        self._calls.append(Call(kernel, arguments, logits.rows.count, label=ROUTER))
        return Routes(routing, experts, weights)

    def experts(self, x: Tensor, routes: Routes[Tensor], experts: Feedforward) -> Tensor:
        total, active = routes.routing.experts, routes.routing.active
        slots = RowSet(x.rows.capacity * active, most_groups(x.rows.capacity, total, active))
        places, slot_tokens = np.zeros((x.rows.capacity, active), np.int32), np.zeros(slots.capacity, np.int32)
        arguments = Arguments(
            Sort,
            tokens=x.rows.count,
            experts=self._plain(routes.experts),
            slots=places,
            slot_tokens=slot_tokens,
            groups=slots.groups,
            group_count=slots.group_count,
            slot_count=slots.count,
        )
        kernel = compile_kernel(self._isa, sort_by_expert, total, active)
        self._calls.append(Call(kernel, arguments, counter(1), label=ROUTER))
        self.sorted_choices.append((total, slots))
        guess = self._guess_next(x, experts)
        first = len(self._calls)
        y = self._feedforward(x, slots, slot_tokens, experts)
        if self._pool:
            self._calls.insert(first, self._pool.guard(experts, x.rows, slots, guess, len(self._calls) - first))
        return Tensor(
            x.rows, y.width, deferred=RowPass(x.rows, y.width, self._plain(y), places, self._plain(routes.weights))
        )

    def _guess_next(self, x: Tensor, experts: Feedforward) -> Buffer | None:
        """A block changes the residual stream only a little, so the next router can be asked with this one's input."""
        following = self._pool.following(experts) if self._pool else None
        if following is None:
            return None
        return self._plain(self.route(self.linear(x, following.router)[0], following.routing).experts)
