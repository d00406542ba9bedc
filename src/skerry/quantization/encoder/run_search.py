"""From floats to a `GridFormat`: find each sub-block's step roughly, then try the storable steps around it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from skerry.backends.cpu.vector import (
    Pointer,
    Value,
    clip,
    f32,
    fma,
    from_half,
    maximum,
    nearest_int,
    rint,
    sqrt,
    to_half,
    u32,
)  # fmt: skip
from skerry.formats import GridFormat
from skerry.formats.grids import grid_codes
from skerry.quantization.encoder.grid import Best, divide, each
from skerry.quantization.encoder.runs import RUN, nearest_run, run_fields, run_levels
from skerry.quantization.encoder.search import half_covering
from skerry.quantization.encoder.storage import LaneBlocks

_STRETCHES = (0.8, 0.9, 1.0, 1.1, 1.2, 3.0)  # of a first guess at the step. The last suits values of one magnitude
_SCALES_TRIED = 5


class Fit(NamedTuple):
    """With these levels, the error at any step is step * (step * squares - 2 * cross) plus a constant."""

    cross: Value
    squares: Value

    def error(self, step: Value) -> Value:
        return step * (step * self.squares - 2.0 * self.cross)


class RunSubBlock:
    """`values` and `importance` hold a vector for each column. Errors are squared, and weighted by the importance."""

    def __init__(self, format: GridFormat, values: Pointer, importance: Pointer) -> None:
        self._k, self._format, self._values, self._importance = values.k, format, values, importance
        self._count = format.sub_block // RUN

    def fit(self) -> Value:
        """A good step, unrounded."""
        guess, best, runs = self._guess(), Best(self._k, 1), self._k.scratch(u32[self._k.isa.lanes], self._count)
        with each(self._k, [(stretch,) for stretch in _STRETCHES]) as (stretch,):
            fit = self.round(guess * stretch, runs)
            step = divide(fit.cross, fit.squares)
            best.offer(fit.error(step), step)
        return best.values[0]

    def _guess(self) -> Value:
        """The step that gives the grid the values' root mean square, if their peak is then about within reach."""
        levels = self._format.levels[0]
        mean_square = float(np.square(levels)[grid_codes(self._format.name)].mean())
        squares, total, peak = (self._k.variable(self._values.element) for _ in range(3))
        with self._k.loop(self._format.sub_block) as i:
            x, weight = self._values[i], sqrt(self._importance[i])  # the root keeps one column from deciding alone
            squares.value, total.value = fma(x * weight, x, squares.value), total.value + weight
            peak.value = maximum(peak.value, abs(x))
        return maximum(sqrt(squares.value / total.value / mean_square), peak.value / (2 * levels[-1] - levels[-2]))

    def round(self, step: Value, runs: Pointer) -> Fit:
        cross, squares = self._k.variable(step.type), self._k.variable(step.type)
        with self._k.loop(self._count) as at:
            values, weights = (
                [column[at * RUN + i] for i in range(RUN)] for column in (self._values, self._importance)
            )
            runs[at] = nearest_run(self._format, values, weights, step)
            for x, weight, level in zip(values, weights, run_levels(self._format, runs[at]), strict=True):
                cross.value = fma(weight * level, x, cross.value)
                squares.value = fma(weight * level, level, squares.value)
        return Fit(cross.value, squares.value)


def run_step(format: GridFormat, d: Value, scale: Value) -> Value:
    return d * format.unit * fma(scale, 2.0, 1.0)


def choose_scale(
    format: GridFormat,
    d: Value,
    near: Value,
    runs: Pointer,
    attempt: Callable[[Value, Pointer], Sequence[Value]],
    extras: int = 0,
) -> list[Value]:
    """The best scale, as a float, of those whose step is about `near`. Writes the runs that go with it.

    `attempt` rounds the sub-block to a step and writes its runs. It gives the error and then `extras` more values,
    which follow the scale in the result.
    """
    k, count = d.k, format.sub_block // RUN
    centre = rint(clip(divide(near, d * (2 * format.unit)) - 0.5, 0, 1 << format.scales.bits))
    first = clip(centre - _SCALES_TRIED // 2, 0, (1 << format.scales.bits) - _SCALES_TRIED)
    tried = k.scratch(runs.element, count)
    best = Best(k, count + 1 + extras)
    with each(k, [(offset,) for offset in range(_SCALES_TRIED)]) as (offset,):
        error, *others = attempt(run_step(format, d, first + offset), tried)
        best.offer(error, *(tried[i].view(f32) for i in range(count)), first + offset, *others)
    for i in range(count):
        runs[i] = best.values[i].view(u32)
    return best.values[count:]


def fit_steps(format: GridFormat, tile: Pointer, importance: Pointer) -> tuple[Value, Pointer]:
    """A block's `d` as float16, and a good step for each sub-block."""
    k = tile.k
    steps, widest = k.scratch(tile.element, format.scales.count), k.variable(tile.element)
    with k.loop(format.scales.count) as index:
        steps[index] = RunSubBlock(format, tile + index * format.sub_block, importance + index * format.sub_block).fit()
        widest.value = maximum(widest.value, steps[index])
    return half_covering(widest.value / (format.unit * ((2 << format.scales.bits) - 1))), steps


def search_runs(format: GridFormat, tile: Pointer, importance: Pointer) -> LaneBlocks:
    """`tile` and `importance` hold a vector for each of a block's columns."""
    k, words = tile.k, u32[tile.k.isa.lanes]
    d, steps = fit_steps(format, tile, importance)
    runs, scales = k.scratch(words, format.block // RUN), k.scratch(words, format.scales.count)
    cross, squares = k.variable(tile.element), k.variable(tile.element)
    with k.loop(format.scales.count) as index:
        first = index * format.sub_block
        sub_block = RunSubBlock(format, tile + first, importance + first)

        def attempt(step: Value, tried: Pointer) -> Sequence[Value]:
            fit = sub_block.round(step, tried)
            return fit.error(step), *fit

        scale, *sums = choose_scale(format, from_half(d), steps[index], runs + first // RUN, attempt, extras=2)
        fit = Fit(*sums)
        scales[index] = nearest_int(scale).view(u32)
        multiple = format.unit * fma(scale, 2.0, 1.0)
        cross.value = fma(multiple, fit.cross, cross.value)
        squares.value = fma(multiple * multiple, fit.squares, squares.value)
    indices, signs = run_fields(format, runs)
    return LaneBlocks(indices, to_half(divide(cross.value, squares.value)), scales=scales, signs=signs)
