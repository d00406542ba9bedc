"""Rounding a panel block by block, with each sub-block's grid chosen after the feedback that reaches it.

A block is rounded several times, each trial with other candidates, and each row keeps its best trial.
"""

from collections.abc import Callable

from skerry.backends.cpu.vector import Kernel, Pointer, Record, Value, address, f32, fma, integer, minimum, where
from skerry.formats import GridFormat
from skerry.quantization.rounding.factor import PANEL
from skerry.quantization.rounding.feedback import Feedback
from skerry.quantization.rounding.ladder import Ladder, Rounder
from skerry.quantization.rounding.run_choices import RunChoices
from skerry.quantization.rounding.scales import ScaleSearch, block_units, narrowest

NOTES = 6  # words kept for each sub-block: its step and low and the block's units, or its scale, d and runs


class BlocksCall(Record):
    """Matrices are [columns, rows], from the panel's first column on."""

    values = address(f32)  # the best values, given earlier panels. The rounded ones take their place
    notes = address(f32)  # [sub-blocks, NOTES, rows]
    pivots = address(f32)
    couplings = address(f32)
    columns = integer()
    rows = integer()
    trials = integer()


class _LadderChoices:
    """Chooses for one block, whose columns' best values and pivots it is made from."""

    def __init__(self, ladder: Ladder, block: int, sub_block: int, values: Pointer, pivots: Pointer) -> None:
        self._ladder, self._sub_block, self._pivots, k = ladder, sub_block, pivots, values.k
        self._widest, self._deepest = k.variable(values.element), k.variable(values.element)
        if ladder.scale_range:
            with k.loop(0, block, sub_block) as first:
                step, low = ScaleSearch(ladder, values + first, sub_block).spanning()
                self._widest.value = where(abs(step) > abs(self._widest.value), step, self._widest.value)
                self._deepest.value = minimum(self._deepest.value, low)

    def choose(self, first: Value, values: Pointer, phase: Value, notes: Pointer) -> Callable[[Value, Value], Value]:
        """Note a sub-block's choices. The result rounds a column, given its place there and its best value."""
        ladder, count = self._ladder, self._sub_block
        units = block_units(ladder, self._widest.value, self._deepest.value, phase)
        search = ScaleSearch(ladder, values, count)
        grid, _ = search.best(lambda column: self._pivots[first + column], units, narrowest(ladder, count), phase)
        for i, note in enumerate((*grid, *units)):
            notes[i] = note
        rounder = Rounder(ladder, grid)
        return lambda _, x: rounder.value(x)


def round_blocks(k: Kernel, format: Ladder | GridFormat, block: int, sub_block: int) -> None:
    call, vector = BlocksCall(k.pointer()), f32[k.isa.lanes]
    rows, pivots, feedback = call.rows, call.pivots, Feedback(call.couplings)
    targets, moved = k.scratch(vector, PANEL), k.scratch(vector, sub_block)
    rounded, best_misses = k.scratch(vector, block), k.scratch(vector, block)
    note_count = block // sub_block * NOTES
    notes = k.scratch(vector, note_count)
    with k.loop(note_count) as i:
        notes[i] = 0.0

    def keep(better: Value, source: Pointer, count: int, destination: Pointer, stride: Value | int) -> None:
        with k.loop(count) as i:
            place = (destination.cast(f32) + i * stride).cast(vector)
            place.store(where(better, source[i], place.load()))

    with k.loop(0, rows, vector.lanes) as row:
        with k.loop(call.columns) as column:
            targets[column] = (call.values + (column * rows + row)).load(vector.lanes)
        with k.loop(0, call.columns, block) as start:
            feedback.advance(targets + start, start, block, 0, targets + start)
            choices = (
                RunChoices(format, targets + start, pivots + start, feedback, start)
                if isinstance(format, GridFormat)
                else _LadderChoices(format, block, sub_block, targets + start, pivots + start)
            )
            least = k.variable(vector)
            with k.loop(call.trials) as trial:
                phase, loss = (trial.to(f32) / call.trials.to(f32)).splat(vector.lanes), k.variable(vector)
                with k.loop(0, block, sub_block) as first:
                    feedback.advance(targets + start + first, start + first, sub_block, start, moved)
                    round_column = choices.choose(first, moved, phase, notes + first // sub_block * NOTES)

                    def miss(column: Value, x: Value) -> Value:
                        rounded[first + column] = value = round_column(column, x)
                        loss.value = fma((x - value) * pivots[start + first + column], x - value, loss.value)
                        return x - value

                    feedback.round(moved, start + first, sub_block, miss)
                better = (loss.value < least.value) | trial.equals(0)
                least.value = where(better, loss.value, least.value)
                keep(better, feedback.misses + start, block, best_misses, vector.lanes)
                keep(better, rounded, block, call.values + (start * rows + row), rows)
                keep(better, notes, note_count, call.notes + (start // sub_block * NOTES * rows + row), rows)
            with k.loop(block) as column:
                feedback.misses[start + column] = best_misses[column]
