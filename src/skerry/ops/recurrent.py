"""Operations that carry a state of fixed size along each sequence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from skerry.cache.state import RecurrentState
from skerry.ops.rows import T
from skerry.weights import Weight

UNIT_EPSILON = 1e-6  # joins the sum of squares when queries and keys are scaled to unit length


@dataclass(frozen=True)
class Convolution:
    """Each channel's weighted sum of its own recent inputs, then SiLU. The last tap weighs the current token."""

    weight: Weight  # [channels, taps], with any further axes of 1
    state: RecurrentState  # [(taps - 1) * dilation, channels]: the latest inputs, oldest first
    dilation: int = 1  # tokens from one tap to the next

    @classmethod
    def over(cls, channels: int, weight: Weight, dilation: int = 1) -> "Convolution":
        return cls(weight, RecurrentState(((weight.size // channels - 1) * dilation, channels)), dilation)

    @property
    def taps(self) -> int:
        return self.state.shape[0] // self.dilation + 1


@dataclass(frozen=True)
class DeltaRule:
    """Each value head keeps a matrix S. With q and k at unit length, a token does this:

    S = S * exp(rate * softplus(decay + decay_bias))      # row by row
    S = S + outer(k, sigmoid(strength) * (v - k @ S))
    output = q @ S / sqrt(key size)
    """

    state: RecurrentState  # [value heads, key size, value size]
    key_heads: int  # of queries too; it divides the value heads
    rate: Weight  # one for each value head, negative
    decay_bias: Weight  # one for each value head, or for each row of each
    tiled: bool = False  # whether value head h reads key head h % key_heads and not h // (value heads / key_heads)

    @property
    def decays_by_row(self) -> bool:
        return self.decay_bias.size > self.state.shape[0]

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of the queries, the keys and the values."""
        heads, key_size, value_size = self.state.shape
        return self.key_heads * key_size, self.key_heads * key_size, heads * value_size

    def key_head(self, value_head: int) -> int:
        return value_head % self.key_heads if self.tiled else value_head // (self.state.shape[0] // self.key_heads)


class RecurrentOps(Protocol[T]):
    def convolve(self, x: T, convolution: Convolution) -> T: ...

    def delta_rule(self, inputs: Sequence[T], decays: T, strengths: T, rule: DeltaRule) -> T:
        """`inputs` is the queries, keys and values: three tensors, or one that holds them side by side."""
