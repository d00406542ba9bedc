"""Fitting one sub-block in each lane to a grid of levels: value = step * level + low."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from skerry.backends.cpu.vector import (
    Kernel,
    Pointer,
    Value,
    clip,
    f32,
    fma,
    i32,
    maximum,
    minimum,
    nearest_int,
    rint,
    u32,
    where,
)  # fmt: skip
from skerry.formats import BlockFormat

_CHAINS = 2  # independent running sums, to hide the latency of an add
_UNROLL = 8


class Grid(NamedTuple):
    step: Value
    low: Value  # zero in a format with no minimum


class Best:
    """For each lane, the values that were offered with the least error. The first offer wins a tie."""

    def __init__(self, k: Kernel, count: int) -> None:
        self._error = k.variable(f32[k.isa.lanes], np.inf)
        self._values = [k.variable(f32[k.isa.lanes]) for _ in range(count)]

    def offer(self, error: Value, *values: Value) -> None:
        better = error < self._error.value
        for variable, value in zip((self._error, *self._values), (error, *values), strict=True):
            variable.value = where(better, value, variable.value)

    @property
    def values(self) -> list[Value]:
        return [variable.value for variable in self._values]


def divide(numerator: Value | float, denominator: Value) -> Value:
    """Zero where the denominator is."""
    return where(denominator.differs(0), numerator / denominator, 0.0)


@contextmanager
def each(k: Kernel, choices: Sequence[Sequence[float]]) -> Iterator[list[Value]]:
    """A loop that runs in the kernel, over tuples of constants."""
    width = len(choices[0])
    table = k.scratch(f32, len(choices) * width)
    table.store(k.constant(f32[len(choices) * width], [float(number) for choice in choices for number in choice]))
    with k.loop(len(choices)) as index:
        yield [table[index * width + i].splat(k.isa.lanes) for i in range(width)]


class SubBlock:
    """`values` and `importance` hold a vector for each column. Errors are squared, and weighted by the importance."""

    def __init__(self, format: BlockFormat, values: Pointer, importance: Pointer) -> None:
        self._k, self._format, self._values, self._importance = values.k, format, values, importance
        self._has_low = format.dmin_offset is not None
        self._zero = self._k.constant(values.element, 0)

    def fit(self, brief: bool = False) -> tuple[Grid, Value]:
        """The best grid that the search finds, with its step and low unrounded, and the mean of the levels used.

        A brief search, for evenly spaced levels, takes half the time and leaves a few percent more squared error.
        """
        smallest, largest = self._range()
        total, moment = self._sums(2, lambda x, weight: ((weight, None), (weight, x)))
        best = Best(self._k, 3)

        def refit(grid: Grid) -> None:
            best.offer(*self._least_squares(grid, total, moment))

        if self._has_low:
            smallest = minimum(smallest, 0.0) if self._format.mins else smallest
            with each(self._k, _spans(self._format, brief)) as (bottom, top):
                step = (largest - smallest) / (top - bottom)
                refit(Grid(step, smallest - step * bottom))
            with self._k.loop(1 if brief else 2):
                refit(Grid(*best.values[:2]))
        else:
            extreme = where(largest > -smallest, largest, smallest)
            with each(self._k, _reaches(self._format, brief)) as (reach,):
                refit(Grid(extreme / reach, self._zero))
        step, low, mean_level = best.values
        return Grid(step, low), mean_level

    def error(self, grid: Grid) -> Value:
        place = self._placer(grid)

        def terms(x: Value, weight: Value) -> Iterable[tuple[Value, Value]]:
            miss = fma(nearest_level(self._format.levels, place(x)), grid.step, grid.low) - x
            yield weight * miss, miss

        return self._sums(1, terms)[0]

    def write_codes(self, grid: Grid, codes: Pointer) -> None:
        place = self._placer(grid)
        with self._k.loop(0, self._format.sub_block, _UNROLL) as first:
            for i in range(_UNROLL):
                codes[first + i] = nearest_code(self._format.levels, place(self._values[first + i])).view(u32)

    def _range(self) -> tuple[Value, Value]:
        values = [self._values[i] for i in range(self._format.sub_block)]
        return functools.reduce(minimum, values), functools.reduce(maximum, values)

    def _least_squares(self, grid: Grid, total: Value, moment: Value) -> tuple[Value, Value, Value, Value]:
        """Round to `grid`, and solve for the grid that suits those levels: error less a constant, step, low, mean."""
        place = self._placer(grid)

        def terms(x: Value, weight: Value) -> Sequence[tuple[Value, Value | None]]:
            level = nearest_level(self._format.levels, place(x))
            weighted = weight * level
            return (weighted, x), (weighted, level), (weighted, None)

        cross, squares, levels = self._sums(3, terms)
        step = divide(cross, squares)
        if not self._has_low:
            return -step * cross, step, self._zero, self._zero
        mean_level, mean = levels / total, moment / total
        spread = squares - levels * mean_level
        free_step = where(spread > 1e-5 * squares, (cross - levels * mean) / spread, 0.0)  # or all levels are one
        low = mean - free_step * mean_level
        if self._format.mins:  # which can only lower the grid
            step, low = where(low > 0, step, free_step), minimum(low, 0.0)
        else:
            step = free_step
        return -(step * cross + low * moment), step, low, mean_level

    def _sums(self, count: int, terms: Callable[[Value, Value], Iterable[tuple[Value, Value | None]]]) -> list[Value]:
        """`count` sums over the sub-block, of the products that `terms` makes from a value and its importance."""
        chains = [[self._k.variable(self._values.element) for _ in range(count)] for _ in range(_CHAINS)]
        with self._k.loop(0, self._format.sub_block, _UNROLL) as first:
            for i in range(_UNROLL):
                products = terms(self._values[first + i], self._importance[first + i])
                for running, (left, right) in zip(chains[i % _CHAINS], products, strict=True):
                    running.value = running.value + left if right is None else fma(left, right, running.value)
        return [sum((chain.value for chain in others), one.value) for one, *others in zip(*chains, strict=True)]

    def _placer(self, grid: Grid) -> Callable[[Value], Value]:
        return placer(self._format.levels, grid, self._has_low)


def placer(levels: Sequence[int], grid: Grid, has_low: bool) -> Callable[[Value], Value]:
    """From a value to its place among the levels, not yet rounded."""
    inverse = divide(1.0, grid.step)
    shift = -grid.low * inverse
    return lambda x: clip(fma(x, inverse, shift) if has_low else x * inverse, levels[0], levels[-1])


def nearest_code(levels: Sequence[int], place: Value) -> Value:
    height = nearest_int(place) - levels[0]
    if _are_even(levels):
        return height
    # Bisect the midpoints. Tables start with 0, so a lane's upper three bytes look up nothing.
    midpoints = (0, *((below + above) // 2 - levels[0] for below, above in itertools.pairwise(levels)))
    code = place.k.constant(i32[place.lanes], 0)
    for bit in (8, 4, 2, 1):
        code = where(height > place.k.isa.look_up(midpoints, code | bit).view(i32), code | bit, code)
    return code


def nearest_level(levels: Sequence[int], place: Value) -> Value:
    if _are_even(levels):
        return rint(place)
    heights = tuple(level - levels[0] for level in levels)
    return (place.k.isa.look_up(heights, nearest_code(levels, place)).view(i32) + levels[0]).to(f32)


def _are_even(levels: Sequence[int]) -> bool:
    return levels[-1] - levels[0] == len(levels) - 1


def _reaches(format: BlockFormat, brief: bool) -> list[tuple[float]]:
    """Where to try the value of greatest magnitude: around either end of the levels, and further in on fine grids."""
    levels = format.levels
    if len(levels) > 64:
        return [(float(reach),) for reach in levels[: 3 if brief else 4]]
    if brief:
        return [(levels[0] + gaps,) for gaps in (-0.35, 0.2, 0.75)]
    inward = 0.5 + len(levels) / 12
    ends = ((levels[0], levels[1], 10), (levels[-1], levels[-2], 6 if format.codebook or len(levels) <= 16 else 0))
    return [
        (end + (neighbour - end) * float(gaps),)
        for end, neighbour, count in ends
        for gaps in np.linspace(-0.7, inward, count)
    ]


def _spans(format: BlockFormat, brief: bool) -> list[tuple[float, float]]:
    """Where to try the smallest and the largest value."""
    top = format.levels[-1]
    if brief:
        return [(shift, top + shift) for shift in (-0.25, 0.25)]
    insets = np.linspace(-0.45, 0.15 + top / 30, 4).tolist()
    return [(below, top - above) for below, above in itertools.product(insets, insets)]
