"""Embeddings of the last few tokens, from a table too large to load."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

from skerry.weights import Weight

Rows = TypeVar("Rows", covariant=True)


@dataclass(frozen=True)
class NgramTable:
    """Each head picks one row for a token. The heads are shared out evenly, in order, among n-grams of 2, 3 and so on.

    An n-gram's hash is the xor of its tokens times their multipliers, in wrapping int64, and a head's row is
    offset + hash mod size. `end_of_text` stands in for tokens before the sequence, and before an earlier `end_of_text`.
    """

    weight: Weight  # [rows, columns]; its parts are runs of rows
    multipliers: tuple[int, ...]  # for the current token, the one before it, and so on
    sizes: tuple[int, ...]  # one for each head
    offsets: tuple[int, ...]
    end_of_text: int

    @property
    def width(self) -> int:
        return len(self.sizes) * self.weight.shape[1]


class NgramOps(Protocol[Rows]):
    def embed_ngrams(self, table: NgramTable) -> Rows:
        """The rows that the heads pick for each of the step's tokens, side by side."""
