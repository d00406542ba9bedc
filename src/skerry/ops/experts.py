"""Choosing experts for each token, and running them."""

from dataclasses import dataclass
from typing import Generic, Literal, Protocol

from skerry.ops.products import Feedforward
from skerry.ops.rows import T
from skerry.weights import Weight


@dataclass(frozen=True)
class ExpertGroups:
    """Only the experts of the `kept` best of `count` equal groups may be chosen."""

    count: int
    kept: int
    best: Literal[1, 2]  # how many of a group's highest ranks are summed to rank it


@dataclass(frozen=True)
class Routing:
    """Each token takes the `active` experts of highest rank, which is score + bias; the lower index wins a tie."""

    experts: int
    active: int
    scores: Literal["softmax", "sigmoid"] = "softmax"  # of the logits; they also weigh the chosen experts
    normalize: bool = True  # whether the chosen scores are made to sum to 1
    scale: float = 1.0  # on the weights, after that
    bias: Weight | None = None
    groups: ExpertGroups | None = None


@dataclass(frozen=True)
class Routes(Generic[T]):
    routing: Routing
    experts: T  # int32 [tokens, active], the highest rank first
    weights: T  # [tokens, active]


class ExpertOps(Protocol[T]):
    def route(self, logits: T, routing: Routing) -> Routes[T]: ...

    def experts(self, x: T, routes: Routes[T], experts: Feedforward) -> T:
        """For each token, the weighted sum of its experts' outputs.

        On a torch device `experts` may be fewer than the routing has. A negative choice is elsewhere, and adds nothing.
        """
