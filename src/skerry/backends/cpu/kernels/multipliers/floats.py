"""Float weights times float activations."""

from collections.abc import Callable

from skerry.backends.cpu.kernels.multipliers.work import Cell, Multiplier, Slots, TileWork
from skerry.backends.cpu.kernels.tiles import GROUP, ROW_VECTORS, FloatTile, GroupedTile
from skerry.backends.cpu.vector import Kernel, Pointer, Value, Variable, f32, fma, i32

_UNROLLED = 4


def _chain(
    k: Kernel, inputs: list[Pointer], start: Value | int, columns: int, weights: Callable[[Value], list[Value]]
) -> dict[Cell, Value]:
    """The products of some columns, in a fresh chain of sums, so that neighbouring chains overlap in the core."""
    sums = {(t, r): k.variable(f32[k.isa.lanes]) for t in range(len(inputs)) for r in range(ROW_VECTORS)}
    with k.loop(0, columns, _UNROLLED) as first:
        for column in (first + start + offset for offset in range(_UNROLLED)):
            vectors = weights(column)
            for t, block in enumerate(inputs):
                x = block.cast(f32)[column].splat(k.isa.lanes)
                for r, weight in enumerate(vectors):
                    sums[t, r].value = fma(weight, x, sums[t, r].value)
    return {cell: total.value for cell, total in sums.items()}


class FloatMultiplier(Multiplier):
    def __init__(self, k: Kernel, tile: FloatTile) -> None:
        self._k, self._tile = k, tile

    def unpack(self, packed: Pointer, slot: Value | int, codes: bool) -> None:
        """Floats are read where they lie."""

    def accumulate(self, work: TileWork, totals: dict[Cell, Variable]) -> None:
        lanes = self._k.isa.lanes

        def weights(column: Value) -> list[Value]:
            return [self._tile.read(work.packed, column, r * lanes, lanes) for r in range(ROW_VECTORS)]

        work.prefetch(0)
        for cell, value in _chain(self._k, work.inputs, 0, GROUP, weights).items():
            totals[cell].value += value


class Float8Multiplier(Multiplier):
    def __init__(self, k: Kernel, tile: GroupedTile, slots: int) -> None:
        self._k, self._tile, self._register = k, tile, Slots(k, slots, tile.columns)

    def _decoded(self, packed: Pointer, column: Value) -> list[Value]:
        lanes, floats = self._k.isa.lanes, self._tile.floats(packed, column, 0, self._tile.rows)
        return [floats[r * lanes : (r + 1) * lanes] for r in range(ROW_VECTORS)]

    def unpack(self, packed: Pointer, slot: Value | int, codes: bool) -> None:
        if codes:
            with self._k.loop(self._tile.columns) as column:
                for r, vector in enumerate(self._decoded(packed, column)):
                    self._register(slot, column, r).store(vector.view(i32))

    def accumulate(self, work: TileWork, totals: dict[Cell, Variable]) -> None:
        k, lanes, columns = self._k, self._k.isa.lanes, self._tile.strip.step_columns

        def weights(column: Value) -> list[Value]:
            if work.unpacked:
                return [self._register(work.slot, column, r).load().view(f32) for r in range(ROW_VECTORS)]
            return self._decoded(work.packed, column)

        running = {cell: Variable(total.value) for cell, total in totals.items()}
        with k.loop(self._tile.steps) as step:
            work.prefetch(step)
            sums = _chain(k, work.inputs, step * columns, columns, weights)
            scales = [self._tile.scale(work.packed, r * lanes, lanes) for r in range(ROW_VECTORS)]
            for (t, r), value in sums.items():
                running[t, r].value = fma(value, scales[r], running[t, r].value)
        for cell, total in totals.items():
            total.value = running[cell].value
