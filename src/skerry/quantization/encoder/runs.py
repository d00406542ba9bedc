"""The nearest run of eight values that a `GridFormat` can hold, for each lane.

A run is held as uint32: the code of each column from the low bits up, and the columns' signs in the top byte.
"""

import functools
import operator
from collections.abc import Iterable, Sequence

import numpy as np

from skerry.backends.cpu.vector import Pointer, Value, f32, fma, i32, minimum, u16, u32, where
from skerry.formats import GridFormat
from skerry.formats.grids import grid_codes
from skerry.quantization.encoder.grid import divide

RUN = 8  # columns whose signs may share a parity: one entry of eight, or two of four
_SIGNS = 24
_ROUNDER = 1.5 * 2**23  # adding it leaves a whole number in the low bits


def nearest_run(format: GridFormat, values: Sequence[Value], importance: Sequence[Value], step: Value) -> Value:
    """The run for which Σ importance * (value - step * level)² is least. `step` is not negative.

    Every entry of the grid is tried. Only the choice of a sign to get wrong, for parity's sake, is a guess.
    """
    signs = _combine(x.view(u32) >> 31 << i for i, x in enumerate(values))
    inverse = divide(1.0, step)
    pulls = [abs(x) * inverse * weight for x, weight in zip(values, importance, strict=True)]
    signed_pulls = pulls
    if format.omits_signs:
        wrong = _cheapest_flip(signs, pulls)
        signed_pulls = [where((wrong & 1 << i).differs(0), -pull, pull) for i, pull in enumerate(pulls)]
    width = format.entry_columns
    codes = _combine(
        _nearest_entry(format, signed_pulls[at : at + width], importance[at : at + width]) << at * _code_bits(format)
        for at in range(0, RUN, width)
    )
    if format.omits_signs:  # with the magnitudes known, another column may be cheaper
        signs ^= _cheapest_flip(signs, list(map(operator.mul, pulls, _magnitudes(format, codes))))
    return codes | signs << _SIGNS


def run_levels(format: GridFormat, run: Value) -> list[Value]:
    """What each column stands for, in steps."""
    return [
        (magnitude.view(u32) | run >> _SIGNS + i << 31).view(f32)
        for i, magnitude in enumerate(_magnitudes(format, run))
    ]


def run_fields(format: GridFormat, runs: Pointer) -> tuple[Pointer, Pointer]:
    """The elements of a block's `indices` and `signs`, from its runs."""
    k, count, bits = runs.k, format.block // RUN, _code_bits(format) * format.entry_columns
    packed = grid_codes(format.name) @ (1 << np.arange(0, bits, _code_bits(format)))
    index_of = np.zeros(packed.max() + 1, np.uint16)
    index_of[packed] = np.arange(len(packed))
    table = k.table(u16, index_of.tolist())
    indices, signs = k.scratch(runs.element, format.indices.count), k.scratch(runs.element, format.signs.count)
    entries, stored_signs = format.indices.count // count, format.signs.count // count
    with k.loop(count) as at:
        for i in range(entries):
            indices[at * entries + i] = table.gather(runs[at] >> i * bits & (1 << bits) - 1).to(u32)
        for i in range(stored_signs):
            signs[at * stored_signs + i] = runs[at] >> _SIGNS + i & 1
    return indices, signs


def _nearest_entry(format: GridFormat, pulls: Sequence[Value], importance: Sequence[Value]) -> Value:
    """The codes of the entry with the least Σ importance * level² - 2 * pull * level.

    Costs are integers with their codes in the low bits, so a sum of costs names its entry and `minimum` alone finds
    the best. Entries share the sums of their halves, and those with one first half share an addition too.
    """
    levels, bits, columns = format.levels[0], _code_bits(format), format.entry_columns
    tag_bits, least, most = bits * columns, levels[0], levels[-1]
    bound = _total(fma(weight, (most + least) / 2, abs(pull)) for pull, weight in zip(pulls, importance, strict=True))
    scale = divide(0.99 * 2 ** (31 - tag_bits) / (2 * (most - least)), bound)  # so that no sum overflows
    scaled = [(weight * scale, pull * scale) for pull, weight in zip(pulls, importance, strict=True)]

    @functools.cache
    def cost(column: int, codes: tuple[int, ...]) -> Value:
        """Of `codes` from `column` on, above that of zeros."""
        if not any(codes):
            return scale.k.constant(i32[scale.lanes], 0)
        if len(codes) > 1:
            return cost(column, codes[: len(codes) // 2]) + cost(column + len(codes) // 2, codes[len(codes) // 2 :])
        (weight, pull), level = scaled[column], levels[codes[0]]
        rounded = fma(weight, level**2 - least**2, fma(pull, 2 * (least - level), _ROUNDER))
        return rounded.view(i32) << tag_bits | codes[0] << column * bits

    @functools.cache
    def cheapest(endings: tuple[tuple[int, ...], ...]) -> Value:
        """Split where the sorted endings first differ, so that the same subsets come up again."""
        if len(endings) == 1:
            return cost(columns // 2, endings[0])
        place = next(i for i in range(columns) if endings[0][i] != endings[-1][i])
        split = [ending[place] for ending in endings].index(endings[-1][place])
        return minimum(cheapest(endings[:split]), cheapest(endings[split:]))

    endings_after: dict[tuple[int, ...], list[tuple[int, ...]]] = {}
    for entry in sorted(map(tuple, grid_codes(format.name).tolist())):
        endings_after.setdefault(entry[: columns // 2], []).append(entry[columns // 2 :])
    totals = (cost(0, start) + cheapest(tuple(endings)) for start, endings in endings_after.items())
    return functools.reduce(minimum, totals).view(u32) & (1 << tag_bits) - 1


def _cheapest_flip(signs: Value, costs: Sequence[Value]) -> Value:
    """The bit of the column with the least cost where an odd number of `signs` are set, and otherwise 0."""
    tagged = functools.reduce(minimum, (cost.view(u32) & ~0xFF | 1 << i for i, cost in enumerate(costs)))
    for shift in (4, 2, 1):
        signs ^= signs >> shift
    return where((signs & 1).differs(0), tagged & 0xFF, 0)


def _magnitudes(format: GridFormat, run: Value) -> list[Value]:
    levels, bits = format.levels[0], _code_bits(format)
    heights = tuple(level - levels[0] for level in levels) + (0,) * (16 - len(levels))  # upper bytes look up 0
    codes = (run >> i * bits & (1 << bits) - 1 for i in range(RUN))
    return [(run.k.isa.look_up(heights, code).view(i32) + levels[0]).to(f32) for code in codes]


def _code_bits(format: GridFormat) -> int:
    return (len(format.levels[0]) - 1).bit_length()


def _combine(fields: Iterable[Value]) -> Value:
    return functools.reduce(operator.or_, fields)


def _total(terms: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, terms)
