"""Tiles of grouped formats, whose codes may come from any column of a row."""

from collections.abc import Callable

from skerry.backends.cpu.kernels.tiles import GroupedTile
from skerry.backends.cpu.vector import Kernel, Pointer, Record, Value, address, i32, integer, minimum, u8, u16, u32

_SCRATCH_BYTES = 96 << 10


class Grouping(Record):
    order = address(i32)  # as `column_order` gives it
    tiles = integer()
    tiles_per_group = integer()
    scales_offset = integer()
    zeros_offset = integer()


def repack_grouped(
    k: Kernel, tile: GroupedTile, job: Grouping, columns: Value, starts: Pointer, panel: Pointer
) -> None:
    """Rows are turned to lie one in each lane, as much of them as fits. Then one load fetches any column."""
    strip, lanes = tile.strip, k.isa.lanes
    per_word = 8 if strip.bits == 3 else 32 // strip.bits  # eight 3-bit codes end on a byte, so words overlap
    room = _SCRATCH_BYTES // (4 * lanes)
    turned, words = k.scratch(u32[lanes], room + 1), (columns + per_word - 1) // per_word
    turned[room] = k.constant(u32[lanes], 0)  # for padding, and for columns that another pass brings
    with k.loop(0, tile.rows, lanes) as row, k.loop(0, words, room) as first:
        with k.loop(minimum(words - first, room)) as word:
            offset = (first + word) * (per_word * strip.bits // 8)
            for lane in range(lanes):
                (turned + word).cast(u32)[lane] = Pointer.at(starts[row + lane] + offset, u32).load()

        def code(place: Value) -> Value:
            column = job.order[place].view(u32) - (first * per_word).to(u32)
            word = turned[minimum(column // per_word, room)]
            return word >> column % per_word * strip.bits & (1 << strip.bits) - 1

        with k.loop(job.tiles) as index:
            _place_codes(k, tile, panel + index * tile.size, row, lambda column: code(index * tile.columns + column))
    scale = u16 if strip.scale.block_bytes == 2 else u32
    with k.loop(job.tiles) as index:
        packed, group = panel + index * tile.size, index // job.tiles_per_group
        with k.loop(tile.rows) as row:
            tile.scales(packed).cast(scale)[row] = Pointer.at(starts[row] + job.scales_offset, scale)[group]
            if strip.zero_points:
                tile.zeros(packed)[row] = Pointer.at(starts[row] + job.zeros_offset, u8)[group]


def _place_codes(k: Kernel, tile: GroupedTile, packed: Pointer, row: Value, code: Callable[[Value], Value]) -> None:
    packing, lanes = tile.strip.codes, k.isa.lanes
    if tile.strip.element == "e4m3":
        with k.loop(tile.columns) as column:
            target = packed + column * tile.rows + row
            target.store(target.load(lanes) | code(column).to(u8))
        return
    with k.loop(tile.steps) as step:
        words = [tile.word(packed, step, index, row).load(lanes) for index in range(packing.words)]
        for place in range(tile.strip.step_columns):
            whole = code(step * tile.strip.step_columns + place)
            for index, shift, below, width in packing.pieces(place // 4):
                words[index] |= (whole >> below & (1 << width) - 1) << 8 * (place % 4) + shift
        for index, word in enumerate(words):
            tile.word(packed, step, index, row).store(word)
