"""Rows of a packed matrix as floats. A tied embedding therefore shares the head's one copy."""

from skerry.backends.cpu.kernels.tiles import (
    GROUP,
    FloatTile,
    GridRows,
    GridTile,
    GroupedTile,
    IntegerTile,
    Layout,
    Patterns,
    TileRows,
    paired_column,
    tile_of,
)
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
    strided,
    u8,
)


class Embed(Record):
    ids = address(i32)
    matrix = address(i64)  # a table of one
    panel_bytes = integer()
    tiles = integer()
    order = address(i32)  # for a grouped format, as `column_order` gives it
    scale = real()
    output = strided(f32)  # with room for whole tiles


def embed(k: Kernel, layout: Layout) -> None:
    """One item is one token."""
    stage, token = Embed(k.pointer()), k.integer()
    tile, id = tile_of(layout, k.isa), stage.ids[token].to(token.type)
    panel, row = Pointer.at(stage.matrix[0] + id // tile.rows * stage.panel_bytes, u8), id % tile.rows
    with k.loop(stage.tiles) as index:
        packed = panel + index * tile.size
        start = stage.output[token]
        output = start + index * tile.columns
        if isinstance(tile, FloatTile):
            with k.loop(tile.columns) as column:
                output[column] = tile.read(packed, column, row, 1) * stage.scale
        elif isinstance(tile, GroupedTile):
            _decode_grouped(tile, packed, row, stage.order + index * tile.columns, stage.scale, start)
        elif isinstance(tile, GridTile):
            reader = GridRows(tile, packed, row, 1, Patterns(k, tile, 1))
            reader.start()
            _decode(k, tile, reader, stage.scale, output)
        else:
            _decode(k, tile, TileRows(tile, packed, row, 1), stage.scale, output)


def _decode_grouped(
    tile: GroupedTile, packed: Pointer, row: Value, order: Pointer, scale: Value, output: Pointer
) -> None:
    k, width = packed.k, tile.strip.step_columns
    levels = k.scratch(f32, tile.columns)
    if tile.strip.element == "e4m3":
        with k.loop(tile.columns) as place:
            levels[place] = tile.floats(packed, place, row, 1)
    else:
        with k.loop(tile.steps) as step:
            codes = concatenate([tile.codes(packed, step, quad, row, 1) for quad in range(width // 4)]).view(u8)
            (levels + step * width).store(codes.to(i32).to(f32) - tile.zero(packed, row, 1))
    with k.loop(tile.columns) as place, k.when(order[place] >= 0):
        output[order[place]] = levels[place] * tile.scale(packed, row, 1) * scale


def _decode(k: Kernel, tile: IntegerTile | GridTile, row: TileRows | GridRows, scale: Value, output: Pointer) -> None:
    format = tile.format
    steps, lows = k.scratch(f32, tile.sub_blocks), k.scratch(f32, tile.sub_blocks)
    for sub_block in range(tile.sub_blocks):
        steps[sub_block] = row.half(0) * row.scale(sub_block).to(f32) if format.scales else row.half(0)
        low = row.half(1) if tile.halves > 1 else k.constant(f32, 0)
        if isinstance(row, TileRows) and tile.min_pairs:
            low *= (row.min_pair(sub_block // 2) >> 16 * (sub_block % 2) & 0xFFFF).to(f32)
        lows[sub_block] = low
    with k.loop(tile.columns // GROUP) as group:
        codes = concatenate([row.codes(group, quad) for quad in range(GROUP // 4)]).view(u8)
        if isinstance(tile, GridTile):
            order = [paired_column(tile.format.entry_columns, place) for place in range(GROUP)]
            codes = codes.take(map(order.index, range(GROUP)))
        if tile.codebook:
            levels = k.isa.look_up(tile.codebook, codes).view(i8).to(f32)
        else:
            levels = (codes.to(i32) + tile.levels[0]).to(f32)
        for first in range(0, GROUP, format.sub_block):
            column = group * GROUP + first
            index = column // format.sub_block
            (output + column).store(fma(levels[first : first + format.sub_block], steps[index], lows[index]) * scale)
