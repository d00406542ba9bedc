"""Records routing and the experts' grouped products."""

from dataclasses import replace

import numpy as np

from skerry.backends.cpu.descriptor import RowSet
from skerry.backends.cpu.kernels.routing import Route, route
from skerry.backends.cpu.kernels.sorting import Sort, most_groups, sort_by_expert, tally_choices, tally_width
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
        tokens, token_rows = x.rows, x.rows.in_order
        counted = self._tally(routes, tokens, token_rows)
        self.tallies.append((counted[:, :total], tokens))
        if experts in self.for_outputs:  # the other rows keep places that exist, and nothing reads their sums
            tokens, token_rows = self._step.outputs, self._step.output_rows
            counted = self._tally(routes, tokens, token_rows)
        arguments = Arguments(
            Sort,
            bundles=tokens.bundles,
            bundle_count=tokens.bundle_count,
            token_rows=token_rows,
            experts=self._plain(routes.experts),
            tallies=counted,
            slots=places,
            slot_tokens=slot_tokens,
            groups=slots.groups,
            group_count=slots.group_count,
            slot_count=slots.count,
        )
        kernel = compile_kernel(self._isa, sort_by_expert, total, active)
        self._calls.append(Call(kernel, arguments, tokens.bundle_count, label=ROUTER))
        guess = self._guess_next(x, experts)
        first = len(self._calls)
        y = self._feedforward(x, slots, slot_tokens, experts)
        if self._pool:
            self._calls.insert(first, self._pool.guard(experts, tokens, slots, guess, len(self._calls) - first))
        return Tensor(
            x.rows, y.width, deferred=RowPass(x.rows, y.width, self._plain(y), places, self._plain(routes.weights))
        )

    def _tally(self, routes: Routes[Tensor], tokens: RowSet, token_rows: np.ndarray) -> np.ndarray:
        routing = routes.routing
        tallies = np.zeros((len(tokens.bundles), tally_width(routing.experts)), np.int32)
        arguments = Arguments(
            Sort, bundles=tokens.bundles, token_rows=token_rows, experts=self._plain(routes.experts), tallies=tallies
        )
        kernel = compile_kernel(self._isa, tally_choices, routing.experts, routing.active)
        self._calls.append(Call(kernel, arguments, tokens.bundle_count, label=ROUTER))
        return tallies

    def _guess_next(self, x: Tensor, experts: Feedforward) -> Buffer | None:
        """A block changes the residual stream only a little, so the next router can be asked with this one's input."""
        following = self._pool.following(experts) if self._pool else None
        if following is None:
            return None
        return self._plain(self.route(self.linear(x, following.router)[0], following.routing).experts)
