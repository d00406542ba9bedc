"""What a format lets a sub-block choose, whether it is a GGUF block or a group: value = step * level + low."""

from dataclasses import dataclass
from typing import Literal

from skerry.backends.cpu.vector import Value, f32, fma, i32, maximum, nearest_int, u32, where
from skerry.formats import F16, BlockFormat, FloatFormat, GroupedFormat
from skerry.quantization.encoder.grid import Grid, nearest_code, nearest_level, placer
from skerry.quantization.encoder.search import multiples

_E4M3_LARGEST = 448
_E4M3_LEAST_NORMAL = 2.0**-6


@dataclass(frozen=True)
class Ladder:
    levels: tuple[int, ...]  # for 8-bit floats, only the ends
    low: Literal["none", "float", "multiple of dmin", "zero point"]
    negative_steps: bool
    scale: FloatFormat = F16  # of a step that is not a multiple of the block's d
    scale_range: tuple[int, int] | None = None  # of the multiples of d
    deepest_min: int = 0  # the largest multiple of dmin

    @classmethod
    def of(cls, format: BlockFormat | GroupedFormat) -> "Ladder":
        if isinstance(format, BlockFormat):
            scales, has_low = format.scales, format.dmin_offset is not None
            return cls(
                format.levels,
                "multiple of dmin" if format.mins else "float" if has_low else "none",
                negative_steps=not has_low,
                scale_range=multiples(scales) if scales else None,
                deepest_min=multiples(format.mins)[1] if format.mins else 0,
            )
        if format.element == "e4m3":
            return cls((-_E4M3_LARGEST, _E4M3_LARGEST), "none", False, format.scale)
        if format.zero_points:
            return cls(tuple(range(1 << format.bits)), "zero point", False, format.scale)
        # A negative step turns the longer side of the levels to the largest value. At 8 bits that gains nothing.
        half = 1 << format.bits - 1
        return cls(tuple(range(-half, half)), "none", format.bits < 8, format.scale)

    @property
    def is_float(self) -> bool:
        return len(self.levels) == 2

    @property
    def span(self) -> int:
        return self.levels[-1] - self.levels[0]


class Rounder:
    """Rounds values to one grid in each lane."""

    def __init__(self, ladder: Ladder, grid: Grid) -> None:
        self._ladder, self._grid = ladder, grid
        self._place = placer(ladder.levels, grid, ladder.low != "none")

    def value(self, x: Value) -> Value:
        level = self._level(x)
        return level * self._grid.step if self._ladder.low == "none" else fma(level, self._grid.step, self._grid.low)

    def code(self, x: Value) -> Value:
        if not self._ladder.is_float:
            return nearest_code(self._ladder.levels, self._place(x))
        level = self._level(x)
        normal = (abs(level).view(i32) >> 20) - (120 << 3)
        magnitude = where(abs(level) < _E4M3_LEAST_NORMAL, nearest_int(abs(level) * 512.0), normal)
        return where(level < 0, magnitude | 0x80, magnitude)

    def _level(self, x: Value) -> Value:
        place = self._place(x)
        if not self._ladder.is_float:
            return nearest_level(self._ladder.levels, place)
        power = (maximum(abs(place), _E4M3_LEAST_NORMAL).view(u32) & 0x7F800000).view(f32)
        rounder = power * (1.5 * 2**20)  # adding it leaves three bits after the leading one
        return place + rounder - rounder
