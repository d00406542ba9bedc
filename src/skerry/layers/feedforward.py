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


@dataclass(frozen=True)
class SharedExperts:
    """Routed experts, and beside them an MLP that every token takes."""

    routed: RoutedExperts
    shared: Feedforward
    gate: Linear | None = None  # one logit, whose sigmoid weighs the shared output

    def forward(self, ops: Ops[T], x: T) -> T:
        shared = ops.feedforward(x, self.shared)
        if self.gate:
            shared = ops.gate(shared, ops.linear(x, self.gate)[0], "sigmoid")
        return ops.add(shared, self.routed.forward(ops, x), 1.0)
