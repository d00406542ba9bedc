"""How weights lie in memory for the kernels, worked out from a format's description.

A matrix is a run of panels. A panel is two vectors' worth of rows, and a run of tiles, one for each block of
columns. Every 32-bit lane of a tile belongs to one row, so products need no horizontal sums. A lane's four bytes
serve four neighbouring columns: a quad. Codes keep their stored width.
"""

from typing import TypeAlias

from skerry.backends.cpu.kernels.tiles.blocks import FloatTile, IntegerTile, TileRows
from skerry.backends.cpu.kernels.tiles.grids import GridRows, GridTile, Patterns, paired_column
from skerry.backends.cpu.kernels.tiles.grouped import GroupedTile, Strip, column_order, reorders, strip_of, tile_count
from skerry.backends.cpu.kernels.tiles.panels import (
    EVERY_BYTE,
    GROUP,
    ROW_VECTORS,
    SPAN,
    PackedQuads,
    moved,
    panel_rows,
    round_up,
)
from skerry.backends.cpu.vector import InstructionSet
from skerry.formats import BlockFormat, FloatFormat, Format, GridFormat, GroupedFormat

__all__ = [
    "EVERY_BYTE", "GROUP", "ROW_VECTORS", "SPAN", "FloatTile", "GridRows", "GridTile", "GroupedTile", "IntegerTile",
    "Layout", "PackedQuads", "Patterns", "Strip", "Tile", "TileRows", "column_order", "layout_of", "moved",
    "paired_column", "panel_rows", "reorders", "round_up", "tile_of", "tiles_in",
]  # fmt: skip

Layout: TypeAlias = BlockFormat | FloatFormat | GridFormat | Strip  # what kernels are generated from
Tile: TypeAlias = IntegerTile | FloatTile | GridTile | GroupedTile


def layout_of(format: Format) -> Layout:
    return strip_of(format) if isinstance(format, GroupedFormat) else format


def tile_of(layout: Layout, isa: InstructionSet) -> Tile:
    rows = panel_rows(isa)
    if isinstance(layout, Strip):
        return GroupedTile(layout, rows)
    if isinstance(layout, GridFormat):
        return GridTile(layout, rows)
    return IntegerTile(layout, rows) if isinstance(layout, BlockFormat) else FloatTile(layout, rows)


def tiles_in(tile: Tile, format: Format, columns: int) -> int:
    if isinstance(tile, GroupedTile) and isinstance(format, GroupedFormat):
        return tile_count(tile.strip, columns, format.group)
    return -(-columns // tile.columns)
