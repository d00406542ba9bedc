"""Operations that read a matrix."""

from dataclasses import dataclass
from typing import Protocol

from skerry.ops.rows import T
from skerry.weights import Weight


@dataclass(frozen=True)
class Linear:
    """(x @ weight.T + bias) * scale"""

    weight: Weight
    bias: Weight | None = None
    scale: float = 1.0


@dataclass(frozen=True)
class Activation:
    """g * sigmoid(sharpness * g) * (u + up_offset), once `limit` has capped g above and u on both sides."""

    sharpness: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0


@dataclass(frozen=True)
class Feedforward:
    """down(activation(gate(x), up(x))). For routed experts, the first axis of each weight and bias is the expert."""

    gate: Linear
    up: Linear
    down: Linear
    activation: Activation = Activation()


class ProductOps(Protocol[T]):
    def embed(self, table: Weight, scale: float) -> T:
        """The step's tokens' rows of `table`, times `scale`."""

    def linear(self, x: T, *linears: Linear) -> tuple[T, ...]:
        """Several products of one input, each in its own format, fused where the backend can."""

    def feedforward(self, x: T, feedforward: Feedforward) -> T: ...
