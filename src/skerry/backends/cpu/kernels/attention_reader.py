"""The part of attention that depends on the cache's format: queries times keys, and weights times values."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from skerry.backends.cpu.kernels.attention_items import Attend, AttentionShape, Item
from skerry.backends.cpu.kernels.scheduling import Workspace
from skerry.backends.cpu.vector import Kernel, Pointer, Value, f32, minimum
from skerry.cache.layout import PAGE_TOKENS

_TILE_ROWS = 6

Rows = tuple[Value, Value]  # the first, and the one after the last


@dataclass(frozen=True)
class Page:
    keys: Pointer  # transposed
    stored: Pointer  # the head's part of the page
    following: Pointer | None  # what to prefetch


class Reader(ABC):
    def __init__(self, k: Kernel, space: Workspace, stage: Attend, item: Item, shape: AttentionShape) -> None:
        self._k, self._space, self._stage, self._item, self._shape = k, space, stage, item, shape
        self._tile_vectors = (k.isa.registers - 4) // (_TILE_ROWS + 1) if k.isa.registers > 16 else 2
        self.scores = space.take(f32, shape.most_rows * PAGE_TOKENS)  # the softmax turns them into weights
        self.decays = space.take(f32, shape.most_rows + k.isa.lanes)  # by how much each row's earlier sums must shrink

    @abstractmethod
    def take_query(self, row: Value, source: Pointer) -> None: ...

    @abstractmethod
    def page(self, number: Value, filled: Value) -> Page: ...

    @abstractmethod
    def score(self, rows: Rows, page: Page, filled: Value) -> None: ...

    @abstractmethod
    def mix(self, rows: Rows, page: Page, filled: Value, sums: Callable[[Value], Pointer]) -> None:
        """sums(row) = sums(row) * decays[row] + the row's weights @ the page's values"""

    @abstractmethod
    def finish(self, sums: Pointer) -> None:
        """Turn a row's final sums into the values' own channels."""

    def _row_tiles(self, rows: Rows) -> Iterator[list[Value]]:
        """Generate a body for each number of rows whose sums may share the registers."""
        counts = [n for n in range(_TILE_ROWS, 0, -1) if n % math.gcd(self._shape.group, _TILE_ROWS) == 0]
        with self._k.loop(*rows, _TILE_ROWS) as row:
            for count in self._k.cases(minimum(rows[1] - row, _TILE_ROWS), counts):
                yield [row + r for r in range(count)]

    def _column_tiles(self, width: int, vectors: int) -> Iterator[Sequence[tuple[Value | int, int]]]:
        """Generate a body for each run of up to `vectors` (column, lanes) that together cover `width`."""
        lanes = self._k.isa.lanes
        whole = width - width % (vectors * lanes)
        if whole:
            with self._k.loop(0, whole, vectors * lanes) as column:
                yield [(column + vector * lanes, lanes) for vector in range(vectors)]
        if width > whole:
            yield [(column, min(lanes, width - column)) for column in range(whole, width, lanes)]
