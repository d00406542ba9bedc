"""Operations on residual streams: several states of the model's width, side by side in each token's row."""

from typing import Protocol

from skerry.ops.rows import T

LEAST_AGREEMENT = 1e-6  # a smaller magnitude is raised to this before its root is taken


class StreamOps(Protocol[T]):
    def spread(self, x: T, streams: int, gates: T | None = None, scale: float = 1.0, onto: T | None = None) -> T:
        """Stream s is onto[s] + x * sigmoid(gates[s]) * scale, without the terms that are not given."""

    def merge(self, x: T, gates: T, streams: int) -> T:
        """The mean over the streams of x * sigmoid(gates)."""

    def agreement(self, x: T, other: T, streams: int) -> T:
        """For each stream, sign(a) * sqrt(|a|), where a is x · other / sqrt(the width of a stream)."""
