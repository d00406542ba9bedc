"""Rounding when the grids come first: choosing them for whole groups, and sweeping a panel's codes over them."""

from skerry.backends.cpu.vector import Kernel, Record, Value, address, f32, fma, i64, integer, minimum, real, u8
from skerry.quantization.encoder.grid import Best, Grid, divide
from skerry.quantization.encoder.importance import outlier_importance
from skerry.quantization.rounding.blocks import NOTES
from skerry.quantization.rounding.factor import PANEL
from skerry.quantization.rounding.feedback import Feedback
from skerry.quantization.rounding.ladder import Ladder, Rounder
from skerry.quantization.rounding.scales import ScaleSearch, Units


class GroupsCall(Record):
    values = address(f32)  # [rows / lanes, groups, count, lanes]
    importance = address(f32)  # [groups, count]
    notes = address(f32)  # [groups, NOTES, rows]
    groups = integer()
    count = integer()
    rows = integer()
    trials = integer()
    narrowest = real()


def choose_grids(k: Kernel, ladder: Ladder, favours_outliers: bool) -> None:
    call, vector = GroupsCall(k.pointer()), f32[k.isa.lanes]
    count, zero = call.count, k.constant(vector, 0)
    with k.loop(0, call.rows, vector.lanes) as row, k.loop(call.groups) as group:
        values = (call.values + (row * call.groups + group * vector.lanes) * count).cast(vector)
        by_column, squares = call.importance + group * count, k.variable(vector)
        if favours_outliers:
            with k.loop(count) as column:
                squares.value = fma(values[column], values[column], squares.value)
        per_mean_square = divide(count.to(f32), squares.value)

        def importance(column: Value) -> Value:
            if favours_outliers:
                return by_column[column] * outlier_importance(values[column], per_mean_square)
            return by_column[column]

        search, best = ScaleSearch(ladder, values, count), Best(k, 2)
        with k.loop(call.trials) as trial:
            phase = (trial.to(f32) / call.trials.to(f32)).splat(vector.lanes)
            grid, error = search.best(importance, Units(zero, zero), call.narrowest, phase)
            best.offer(error, *grid)
        for i, note in enumerate(best.values):
            (call.notes + ((group * NOTES + i) * call.rows + row)).store(note)


class SweepCall(Record):
    """Matrices are [columns, rows], from the panel's first column on."""

    targets = address(f32)  # each column's best value before any of this panel changes
    values = address(f32)  # takes the rounded ones
    codes = address(u8)
    notes = address(f32)  # [groups, NOTES, rows]
    groups = address(i64)  # of each column
    couplings = address(f32)
    columns = integer()
    rows = integer()


def sweep(k: Kernel, ladder: Ladder, revises: bool) -> None:
    """What is fed on is how far a column missed its best value or, if this `revises` `values`, how far it changed."""
    call, vector = SweepCall(k.pointer()), f32[k.isa.lanes]
    rows, columns, feedback = call.rows, call.columns, Feedback(call.couplings)
    targets, values, chosen = (k.scratch(vector, PANEL) for _ in range(3))
    codes = k.scratch(u8[vector.lanes], PANEL)
    with k.loop(0, rows, vector.lanes) as row:
        with k.loop(columns) as column:
            targets[column] = (call.targets + (column * rows + row)).load(vector.lanes)
            if revises:
                values[column] = (call.values + (column * rows + row)).load(vector.lanes)

        def miss(column: Value, x: Value) -> Value:
            notes = call.notes + (call.groups[minimum(column, columns - 1)] * NOTES * rows + row)
            rounder = Rounder(ladder, Grid(notes.load(vector.lanes), (notes + rows).load(vector.lanes)))
            chosen[column], codes[column] = rounder.value(x), rounder.code(x).to(u8)
            return (values[column] if revises else x) - chosen[column]

        feedback.round(targets, k.constant(i64, 0), columns, miss)
        with k.loop(columns) as column:
            (call.values + (column * rows + row)).store(chosen[column])
            (call.codes + (column * rows + row)).store(codes[column])
