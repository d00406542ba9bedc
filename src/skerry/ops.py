"""The coarse operations that a backend provides, and the records that parameterise them.

A layer's `forward` is written once over these. `T` is the backend's own handle on float32 [tokens, width], where the
tokens are those of every sequence in the step, laid end to end. Layers pass handles on and never look inside one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np

from skerry.cache.layout import KeysAndValues
from skerry.weights import Weight

T = TypeVar("T")


@dataclass(frozen=True)
class Linear:
    """(x @ weight.T + bias) * scale"""

    weight: Weight
    bias: Weight | None = None
    scale: float = 1.0


@dataclass(frozen=True)
class Norm:
    """x / sqrt(mean(x²) + epsilon) * weight"""

    weight: Weight
    epsilon: float


@dataclass(frozen=True)
class Feedforward:
    """down(silu(gate(x)) * up(x)). For routed experts, each weight and bias has the experts as its first axis."""

    gate: Linear
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Routing:
    """Each token takes the `active` largest logits (the lower index on a tie), weighted by the softmax of those."""

    experts: int
    active: int


@dataclass(frozen=True)
class Routes(Generic[T]):
    routing: Routing
    experts: T  # int32 [tokens, active], the largest logit first
    weights: T  # [tokens, active]


@dataclass(frozen=True)
class Rotation:
    """Rotary position encoding of the first 2 * len(frequencies) channels of each head."""

    frequencies: tuple[float, ...]  # radians per position
    interleaved: bool  # whether pair i is channels (2i, 2i + 1) and not (i, i + len(frequencies))
    magnitude: float = 1.0  # multiplies cosines and sines

    def table(self, positions: np.ndarray) -> np.ndarray:
        """float32 [positions, 2, frequencies]: cosines, then sines. Angles round to float32, as in training."""
        angles = positions.astype(np.float32)[:, None] * np.array(self.frequencies, np.float32)
        turns = np.exp(1j * angles.astype(np.float64)) * self.magnitude
        return np.stack((turns.real, turns.imag), 1).astype(np.float32)


@dataclass(frozen=True)
class Heads:
    """One attention layer's heads. Query head h reads cached head h // (queries / cache.heads)."""

    queries: int
    cache: KeysAndValues
    rotation: Rotation
    score_scale: float
    query_norm: Norm | None = None  # over each head, before the rotation
    key_norm: Norm | None = None


class Ops(Protocol[T]):
    """One step's operations. The backend knows the step's tokens, positions and pages; the model does not."""

    def embed(self, table: Weight, scale: float) -> T:
        """The step's tokens' rows of `table`, times `scale`."""

    def norm(self, x: T, norm: Norm) -> T: ...

    def add(self, x: T, branch: T, scale: float) -> T:
        """x + branch * scale"""

    def linear(self, x: T, *linears: Linear) -> tuple[T, ...]:
        """Several products of one input, each in its own format, fused where the backend can."""

    def feedforward(self, x: T, feedforward: Feedforward) -> T: ...

    def route(self, logits: T, routing: Routing) -> Routes[T]: ...

    def experts(self, x: T, routes: Routes[T], experts: Feedforward) -> T:
        """For each token, the weighted sum of its experts' outputs."""

    def rotate_and_cache(self, queries: T, keys: T, values: T, heads: Heads) -> T:
        """Norm and rotate queries and keys, cache keys and values (saturating at float16), and return the queries."""

    def attend(self, queries: T, heads: Heads) -> T:
        """Causal attention of each token over its own sequence's cache."""

    def outputs(self, x: T) -> T:
        """Only the rows whose logits the step asks for. There may be none."""

    def on_host(self, x: T, function: Callable[[np.ndarray], np.ndarray]) -> T:
        """Run Python on a float32 array at this point of every step. Its result has the shape of its argument."""
