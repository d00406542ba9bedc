"""Rows of a packed matrix as floats. A tied embedding therefore shares the head's one copy."""

from skerry.backends.cpu.kernels.tiles import GROUP, FloatTile, IntegerTile, TileRows, tile_of
from skerry.backends.cpu.vector import (
    Kernel,
    Pointer,
    Record,
    Value,
    address,
    concatenate,
    f32,
    fma,
    i8,
    i32,
    i64,
    integer,
    real,
    u8,
)
from skerry.formats import Format


class Embed(Record):
    ids = address(i32)
    matrix = address(i64)  # a table of one
    panel_bytes = integer()
    tiles = integer()
    scale = real()
    output = address()  # with room for whole tiles
    output_stride = integer()


def embed(k: Kernel, format: Format) -> None:
    """One item is one token."""
    stage, token = Embed(k.pointer()), k.integer()
    tile, id = tile_of(format, k.isa), stage.ids[token].to(token.type)
    panel, row = Pointer.at(stage.matrix[0] + id // tile.rows * stage.panel_bytes, u8), id % tile.rows
    with k.loop(stage.tiles) as index:
        packed = panel + index * tile.size
        output = (stage.output + token * stage.output_stride).cast(f32) + index * tile.columns
        if isinstance(tile, FloatTile):
            with k.loop(tile.columns) as column:
                output[column] = tile.read(packed, column, row, 1) * stage.scale
        else:
            _decode(k, tile, TileRows(tile, packed, row, 1), stage.scale, output)


def _decode(k: Kernel, tile: IntegerTile, row: TileRows, scale: Value, output: Pointer) -> None:
    format = tile.format
    steps, lows = k.scratch(f32, tile.sub_blocks), k.scratch(f32, tile.sub_blocks)
    for sub_block in range(tile.sub_blocks):
        steps[sub_block] = row.half(0) * row.scale(sub_block).to(f32) if format.scales else row.half(0)
        low = row.half(1) if format.dmin_offset is not None else k.constant(f32, 0)
        if format.mins:
            low *= (row.min_pair(sub_block // 2) >> 16 * (sub_block % 2) & 0xFFFF).to(f32)
        lows[sub_block] = low
    with k.loop(tile.columns // GROUP) as group:
        codes = concatenate([row.codes(group, quad) for quad in range(GROUP // 4)]).view(u8)
        if format.codebook:
            levels = k.isa.look_up(format.codebook, codes).view(i8).to(f32)
        else:
            levels = (codes.to(i32) - format.codes.zero).to(f32)
        for first in range(0, GROUP, format.sub_block):
            column = group * GROUP + first
            index = column // format.sub_block
            (output + column).store(fma(levels[first : first + format.sub_block], steps[index], lows[index]) * scale)
