"""Operations on each token's own row."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

import numpy as np

from skerry.weights import Weight

T = TypeVar("T")


@dataclass(frozen=True)
class Norm:
    """x / sqrt(mean(x²) + epsilon) * weight"""

    weight: Weight
    epsilon: float
    group: int | None = None  # norm each run of this many channels apart; the weight is for one run or for all


class RowOps(Protocol[T]):
    def norm(self, x: T, norm: Norm) -> T: ...

    def add(self, x: T, branch: T, scale: float) -> T:
        """x + branch * scale"""

    def gate(self, x: T, gates: T, function: Literal["sigmoid", "silu"]) -> T:
        """x * function(gates). If there are fewer gates than channels, each serves a run of them."""

    def split(self, x: T, *widths: int) -> tuple[T, ...]:
        """Cut `x` into parts of these widths. If it is wider than their sum the pattern repeats, as over heads."""

    def outputs(self, x: T) -> T:
        """Only the rows whose logits the step asks for. There may be none."""

    def on_host(self, x: T, function: Callable[[np.ndarray], np.ndarray]) -> T:
        """Run Python on a float32 array at this point of every step. Its result has the shape of its argument."""
