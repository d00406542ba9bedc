"""Choosing a sub-block's step and low, for each lane. Every candidate is one that the format stores exactly.

Nearly all of the storable grids that could win are tried. Refining one good grid would miss most of the gain, which
comes from grids that happen to pass close to the values that matter.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from skerry.backends.cpu.vector import Pointer, Value, clip, exp, fma, from_half, maximum, minimum, rint, u8, where
from skerry.quantization.encoder.grid import Best, Grid, divide, each
from skerry.quantization.encoder.search import half_covering
from skerry.quantization.encoder.storage import load_floats, store_floats
from skerry.quantization.rounding.factor import TILE
from skerry.quantization.rounding.ladder import Ladder, Rounder

_WIDEST = 1.16  # times the step that just spans the values
_CHAINS = 4  # independent running sums, to hide the latency of an add


class Units(NamedTuple):
    """A block's d and dmin, of which its steps and lows are multiples. Zero in a format without them."""

    step: Value
    low: Value


def narrowest(ladder: Ladder, count: int) -> float:
    """The logarithm of the least step worth trying, over that which spans `count` values. Many have longer tails."""
    if ladder.is_float:
        return 0.0
    clipped_levels = (5.0 if ladder.low == "none" else 2.5) * (1 + max(0.0, math.log2(count / 32)) / 2)
    return -math.log1p(clipped_levels / (len(ladder.levels) - 1))


class ScaleSearch:
    """`values` holds a vector for each of `count` columns, a multiple of `TILE`."""

    def __init__(self, ladder: Ladder, values: Pointer, count: Value | int) -> None:
        self._k, self._ladder, self._values, self._count = values.k, ladder, values, count
        smallest, largest = self._k.variable(values.element, math.inf), self._k.variable(values.element, -math.inf)
        with self._k.loop(0, count, TILE) as first:
            for i in range(TILE):
                smallest.value = minimum(smallest.value, values[first + i])
                largest.value = maximum(largest.value, values[first + i])
        self._smallest, self._largest = smallest.value, largest.value
        if ladder.low == "zero point":  # which lies among the levels, and is never 0 since GPTQ stores it less 1
            self._largest = maximum(self._largest, 0.0)
            self._smallest = minimum(self._smallest, self._largest / (1 - ladder.span))
        elif ladder.low != "float":
            self._smallest = minimum(self._smallest, 0.0)

    def spanning(self) -> Grid:
        """The grid that just holds the values."""
        ladder, smallest, largest = self._ladder, self._smallest, self._largest
        if ladder.low != "none":
            return Grid((largest - smallest) / ladder.span, smallest)
        extreme, zero = where(largest > -smallest, largest, smallest), self._k.constant(largest.type, 0)
        return Grid(extreme / ladder.levels[0] if ladder.negative_steps else abs(extreme) / ladder.levels[-1], zero)

    def best(
        self, importance: Callable[[Value], Value], units: Units, narrowest: Value | float, phase: Value
    ) -> tuple[Grid, Value]:
        """The grid with the least weighted error, and that error. A `phase` from 0 to 1 shifts the candidates."""
        k, ladder, spanning = self._k, self._ladder, self.spanning()
        count = _step_count(ladder)
        spacing = (k.constant(phase.type, math.log(_WIDEST)) - narrowest) / count
        middle = exp(spacing * (count / 2) + narrowest)
        if ladder.low == "none":
            middle *= ladder.levels[0 if ladder.negative_steps else -1] / (ladder.span / 2)
        centre = abs(spanning.step * middle)
        spacing = maximum(spacing, divide(abs(units.step), centre))  # or neighbours would round to the same scale

        # Each row is a place on the scale of steps, a sign, and a share of the spanning step. Rows with a share
        # find the grid of weights that were trained for the format, or have been rounded to it before.
        signs = (1, -1) if ladder.negative_steps else (1,)
        steps = [(place - count / 2, sign, 0.0) for sign in signs for place in range(count)]
        steps += [(0.0, 0, share) for share in (1.0, ladder.levels[0] / ladder.levels[-1])[: len(signs)]]
        best = Best(k, 3)
        with each(k, steps) as (place, sign, share):
            step = self._storable_step(fma(sign * centre, exp((place + phase) * spacing), share * spanning.step), units)
            with each(k, [(shift,) for shift in _shifts(ladder)]) as (shift,):
                grid = Grid(step, self._storable_low(step, shift, units))
                error = self._error(grid, importance)
                best.offer(error, *grid, error)
        step, low, error = best.values
        return Grid(step, low), error

    def _storable_step(self, step: Value, units: Units) -> Value:
        if self._ladder.scale_range:
            return rint(clip(divide(step, units.step), *self._ladder.scale_range)) * units.step
        return self._as_scale(step)

    def _storable_low(self, step: Value, shift: Value, units: Units) -> Value:
        """`shift` notches from the low that centres the levels on the values."""
        ladder = self._ladder
        centred = (self._smallest + self._largest - step * ladder.span) * 0.5
        if ladder.low == "none":
            return self._k.constant(step.type, 0)
        if ladder.low == "zero point":
            return -step * rint(clip(shift - divide(centred, step), 1, ladder.span))
        low = fma(shift, maximum(step * 0.17, -units.low), centred)
        if ladder.low == "float":
            return self._as_scale(low)
        return rint(clip(divide(low, units.low), 0, ladder.deepest_min)) * units.low

    def _as_scale(self, x: Value) -> Value:
        stored = self._k.scratch(x.type, 1).cast(u8)
        store_floats(self._ladder.scale, stored, x)
        return load_floats(self._ladder.scale, stored, x.lanes)

    def _error(self, grid: Grid, importance: Callable[[Value], Value]) -> Value:
        rounder, sums = Rounder(self._ladder, grid), [self._k.variable(grid.step.type) for _ in range(_CHAINS)]
        with self._k.loop(0, self._count, TILE) as first:
            for i in range(TILE):
                x, running = self._values[first + i], sums[i % _CHAINS]
                miss = rounder.value(x) - x
                running.value = fma(miss * importance(first + i), miss, running.value)
        return sum((running.value for running in sums[1:]), sums[0].value)


def block_units(ladder: Ladder, widest: Value, deepest: Value, phase: Value) -> Units:
    """From the most extreme of a block's spanning grids. Each `phase` gives other multiples, and so other luck."""
    zero = phase.k.constant(phase.type, 0)
    if not ladder.scale_range:
        return Units(zero, zero)
    stretch = fma(phase, 0.16 if len(ladder.levels) > 4 else -0.2, 1.0)  # at two bits, the best grids all clip
    d = from_half(half_covering(widest * stretch / max(ladder.scale_range, key=abs)))
    if not ladder.deepest_min:
        return Units(d, zero)
    return Units(d, -abs(from_half(half_covering(deepest * stretch / ladder.deepest_min))))


def _step_count(ladder: Ladder) -> int:
    """Of each sign. Fine levels have more steps that differ in their luck."""
    return 24 if len(ladder.levels) > 32 else 12


def _shifts(ladder: Ladder) -> range:
    reach = {"none": 0, "zero point": 1}.get(ladder.low, 3)
    return range(-reach, reach + 1)
