"""Tiles of grouped formats.

A tile lies within one group, and so has one scale for each row. A wide group repeats its scale in several tiles, and
one that does not fill its last tile is padded. Groups are contiguous here, whatever order the matrix has.
"""

import functools
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from skerry.backends.cpu.kernels.tiles.panels import GROUP, PackedQuads, read_floats, round_up
from skerry.backends.cpu.vector import Pointer, Value, f32, from_half, i8, i16, i32, u16, u32
from skerry.formats import FloatFormat, GroupedFormat

_NARROWEST, _WIDEST = 16, 256


@dataclass(frozen=True)
class Strip:
    """All that kernels know of a grouped format, so that matrices of many shapes and orders share them."""

    element: str
    bits: int
    columns: int  # of a tile
    scale: FloatFormat
    zero_points: bool
    inputs: Literal["blocks", "symmetric", "shifted"]  # rounded by block, or as a whole token without or with a zero

    @property
    def step_columns(self) -> int:
        return _NARROWEST if self.columns % GROUP else GROUP

    @property
    def codes(self) -> PackedQuads:
        """Of one step."""
        return PackedQuads(self.bits, self.step_columns // 4)

    @property
    def code_bytes(self) -> int:
        return 4 * self.codes.words * (self.columns // self.step_columns)

    @property
    def row_bytes(self) -> int:
        return self.code_bytes + self.scale.block_bytes + self.zero_points


def strip_of(format: GroupedFormat) -> Strip:
    inputs: Literal["blocks", "symmetric", "shifted"] = "blocks"
    if rounding := format.input_rounding:
        inputs = "shifted" if (rounding.static()[1] if rounding.static else not rounding.symmetric) else "symmetric"
    strip = Strip(format.element, format.bits, GROUP, format.scale, format.zero_points, inputs)
    return _with_best_width(strip, format.columns, format.group)


@functools.cache
def _with_best_width(strip: Strip, columns: int, group: int) -> Strip:
    def cost(choice: Strip) -> float:
        """The bytes of a row. Narrow steps are slower, and must save more than a tenth."""
        return tile_count(choice, columns, group) * choice.row_bytes * (1 if choice.step_columns == GROUP else 1.1)

    return min((replace(strip, columns=width) for width in range(_WIDEST, 0, -_NARROWEST)), key=cost)


def tile_count(strip: Strip, columns: int, group: int) -> int:
    whole, rest = divmod(columns, group)
    return whole * -(-group // strip.columns) + -(-rest // strip.columns)


def reorders(format: GroupedFormat, strip: Strip) -> bool:
    """Whether any column has another place in the tiles than in the matrix."""
    return format.groups > 1 and (format.column_groups is not None or format.group % strip.columns != 0)


def column_order(format: GroupedFormat, strip: Strip) -> np.ndarray:
    """For each place in a panel's tiles, the matrix's column, or -1 for padding. int32."""
    order = _plain_order(strip, format.columns, min(format.group, format.columns))
    if format.column_groups is None:
        return order
    groups = format.column_groups().astype(np.min_scalar_type(format.groups))  # narrow integers sort in linear time
    permuted: np.ndarray = np.append(np.argsort(groups, kind="stable"), -1).astype(np.int32)[order]
    return permuted


@functools.cache
def _plain_order(strip: Strip, columns: int, group: int) -> np.ndarray:
    order, column = np.full(tile_count(strip, columns, group) * strip.columns, -1, np.int32), np.arange(columns)
    order[column // group * round_up(group, strip.columns) + column % group] = column
    order.flags.writeable = False
    return order


@dataclass(frozen=True)
class GroupedTile:
    """Words of codes step by step, or 8-bit floats column after column; then scales, then zeros; each for every row."""

    strip: Strip
    rows: int

    @property
    def columns(self) -> int:
        return self.strip.columns

    @property
    def steps(self) -> int:
        return self.columns // self.strip.step_columns

    @property
    def size(self) -> int:
        return self.rows * self.strip.row_bytes

    def scales(self, tile: Pointer) -> Pointer:
        return tile + self.rows * self.strip.code_bytes

    def zeros(self, tile: Pointer) -> Pointer:
        return self.scales(tile) + self.rows * self.strip.scale.block_bytes

    def word(self, tile: Pointer, step: Value, index: int, row: Value | int) -> Pointer:
        return tile.cast(u32) + (step * self.strip.codes.words + index) * self.rows + row

    def codes(self, tile: Pointer, step: Value, quad: int, row: Value | int, lanes: int) -> Value:
        """A byte for each of four columns."""
        return self.strip.codes.extract(lambda index: self.word(tile, step, index, row).load(lanes), quad)

    def floats(self, tile: Pointer, column: Value, row: Value | int, lanes: int) -> Value:
        """E4M3 codes as the float16 with the same bits, which is 256 times too small. `scale` makes up for it."""
        return from_half(((tile.cast(i8) + column * self.rows + row).load(lanes).to(i16) << 7 & 0xBFFF).view(u16))

    def scale(self, tile: Pointer, row: Value | int, lanes: int) -> Value:
        scale = read_floats(self.strip.scale, self.scales(tile), row, lanes)
        return scale * 256 if self.strip.element == "e4m3" else scale

    def zero(self, tile: Pointer, row: Value | int, lanes: int) -> Value:
        if self.strip.zero_points:
            return (self.zeros(tile) + row).load(lanes).to(i32).to(f32)
        return tile.k.constant(f32[lanes], 1 << self.strip.bits - 1)
