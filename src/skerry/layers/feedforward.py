"""A block's second half: one MLP for every token, or a few experts chosen for each."""

from dataclasses import dataclass

from skerry.ops import Feedforward, Linear, Ops, Routing, T


@dataclass(frozen=True)
class Mlp:
    projections: Feedforward

    def forward(self, ops: Ops[T], x: T) -> T:
        return ops.feedforward(x, self.projections)


@dataclass(frozen=True)
class RoutedExperts:
    router: Linear
    routing: Routing
    experts: Feedforward

    def forward(self, ops: Ops[T], x: T) -> T:
        routes = ops.route(ops.linear(x, self.router)[0], self.routing)
        return ops.experts(x, routes, self.experts)
