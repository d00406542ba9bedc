"""Error feedback inside a panel, with a row of the matrix in each lane."""

from collections.abc import Callable

from skerry.backends.cpu.vector import Pointer, Value, f32, fma
from skerry.quantization.rounding.factor import PANEL, TILE


class Feedback:
    """A column's best value is its target plus Σ coupling * miss, over the columns before it. Indices count from
    the start of the panel, and `couplings` is `tiled`."""

    def __init__(self, couplings: Pointer) -> None:
        self._k, self._couplings = couplings.k, couplings
        self.misses = self._k.scratch(f32[self._k.isa.lanes], PANEL)

    def advance(self, targets: Pointer, first: Value, count: int, since: Value | int, moved: Pointer) -> None:
        """Move the `count` targets of the columns from `first` on by the misses from `since` up to `first`."""
        with self._k.loop(0, count, TILE) as at:
            for i, x in enumerate(self._moved(targets + at, first + at, since, first)):
                moved[at + i] = x

    def round(
        self,
        targets: Pointer,
        first: Value,
        count: Value | int,
        miss: Callable[[Value, Value], Value],
        begin: Callable[[Value, list[Value]], None] | None = None,
    ) -> None:
        """Go through columns whose targets hold every miss before `first`.

        `miss` is given each one's place among them and its best value, rounds it, and says by how much it missed.
        Before each tile, `begin` is given the same for all of its columns.
        """
        with self._k.loop(0, count, TILE) as at:
            best = self._moved(targets + at, first + at, first, first + at)
            if begin:
                begin(at, best)
            for i in range(TILE):
                self.misses[first + at + i] = missed = miss(at + i, best[i])
                row = self._row(first + at, first + at + i)
                best[i + 1 :] = [fma(row[later], missed, best[later]) for later in range(i + 1, TILE)]

    def _moved(self, targets: Pointer, tile: Value, since: Value | int, until: Value) -> list[Value]:
        sums = [self._k.variable(targets.element) for _ in range(TILE)]
        for i, total in enumerate(sums):
            total.value = targets[i]
        with self._k.loop(since, until) as earlier:
            row, missed = self._row(tile, earlier), self.misses[earlier]
            for i, total in enumerate(sums):
                total.value = fma(row[i], missed, total.value)
        return [total.value for total in sums]

    def _row(self, tile: Value, source: Value) -> Pointer:
        return self._couplings + (tile * PANEL + source * TILE)
