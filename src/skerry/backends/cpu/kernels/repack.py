"""Stored rows to panels of tiles, at load."""

from collections import defaultdict

from skerry.backends.cpu.kernels.tiles import (
    EVERY_BYTE,
    FACTOR_ORDER,
    GROUP,
    BitPlanes,
    FloatTile,
    IntegerTile,
    either,
    moved,
    tile_of,
)
from skerry.backends.cpu.vector import Kernel, Pointer, Record, Value, address, integer, minimum, u16, u32
from skerry.formats import Field, Format

Quad = tuple[Field, list[int]]  # the elements of a field that a word's four bytes take
Moves = dict[tuple[int, int], int]  # (offset of a stored word, shift to the left) -> the bits to keep


class Repack(Record):
    stored = address()
    rows = integer()
    columns = integer()
    packed = address()  # zeroed
    panel_bytes = integer()


def repack(k: Kernel, format: Format) -> None:
    """One item is one panel. The last panel is filled up with copies of the last row."""
    job, panel = Repack(k.pointer()), k.integer()
    tile = tile_of(format, k.isa)
    blocks = job.columns // format.block
    starts = k.scratch(panel.type, tile.rows)
    with k.loop(tile.rows) as row:
        starts[row] = (
            job.stored + minimum(panel * tile.rows + row, job.rows - 1) * blocks * format.block_bytes
        ).address
    packed = job.packed + panel * job.panel_bytes
    if isinstance(tile, FloatTile):
        element = u16 if format.block_bytes == 2 else u32
        with k.loop(0, blocks, GROUP) as first, k.loop(tile.rows) as row:
            stored = Pointer.at(starts[row], element)
            with k.loop(first, minimum(first + GROUP, blocks)) as column:
                packed.cast(element)[column * tile.rows + row] = stored[column]
    else:
        with k.loop(blocks) as block:
            _integer_tile(k, tile, starts, block * format.block_bytes, packed + block * tile.size)


def _integer_tile(k: Kernel, tile: IntegerTile, starts: Pointer, block_offset: Value, packed: Pointer) -> None:
    words = _word_recipes(tile)
    offsets = sorted({offset for moves, _ in words for offset, _ in moves})
    transposed = k.scratch(u32, len(offsets) * tile.rows)
    halves = (packed + 4 * tile.words * tile.rows).cast(u16)
    with k.loop(tile.rows) as row:
        stored = Pointer.at(starts[row] + block_offset, packed.element)
        for index, offset in enumerate(offsets):
            (transposed + row)[index * tile.rows] = (stored + offset).cast(u32).load()
        for index, offset in enumerate(tile.half_offsets):
            (halves + row)[index * tile.rows] = (stored + offset).cast(u16).load()
    with k.loop(0, tile.rows, k.isa.lanes) as row:
        source = {offset: (transposed + row + i * tile.rows).load(k.isa.lanes) for i, offset in enumerate(offsets)}
        for index, (moves, flip) in enumerate(words):
            word = either([moved(source[offset], left) & mask for (offset, left), mask in moves.items()])
            (packed.cast(u32) + row + index * tile.rows).store(word ^ flip)


def _word_recipes(tile: IntegerTile) -> list[tuple[Moves, int]]:
    """For each word of a tile, the stored bits that make it and the bits to flip afterwards."""
    format, words = tile.format, []
    for group in range(0, format.block, GROUP):
        quads = [(format.codes, list(range(first, first + 4))) for first in range(group, group + GROUP, 4)]
        words += _recipes(tile.codes, quads, format.block_bytes)
    quads = [
        (field, [first + byte for byte in FACTOR_ORDER])
        for field in (format.scales, format.mins)
        if field
        for first in range(0, field.count, 4)
    ]
    return words + _recipes(tile.factors, quads, format.block_bytes)


def _recipes(planes: BitPlanes, quads: list[Quad], block_bytes: int) -> list[tuple[Moves, int]]:
    moves: list[Moves] = [defaultdict(int) for _ in range(planes.words)]
    flips = [0] * planes.words
    for quad, (field, elements) in enumerate(quads):
        for index, plane in enumerate(field.planes):
            word, shift = planes.place(index, quad)
            positions = [plane.positions[element] for element in elements]
            nearest = min(positions) // 8
            for byte, position in enumerate(positions):
                # Elements that one load reaches share it, and usually one shift and one mask too.
                offset = min(nearest if position // 8 < nearest + 4 else position // 8, block_bytes - 4)
                target = 8 * byte + shift
                moves[word][offset, target - (position - 8 * offset)] |= (1 << plane.width) - 1 << target
            if field.twos_complement and plane is field.planes[-1]:
                flips[word] |= EVERY_BYTE << shift + plane.width - 1
    return list(zip(moves, flips, strict=True))
