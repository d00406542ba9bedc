"""Tiles whose every word is made of fixed bits of a stored block."""

import functools
from collections import defaultdict
from collections.abc import Iterable

from skerry.backends.cpu.kernels.tiles import (
    EVERY_BYTE,
    GROUP,
    GridTile,
    IntegerTile,
    PackedQuads,
    moved,
    paired_column,
)
from skerry.backends.cpu.vector import Kernel, Pointer, Value, u16, u32
from skerry.formats import Field

Quad = tuple[Field, list[int]]  # the elements of a field that a word's four bytes take
Moves = dict[tuple[int, int], int]  # (offset of a stored word, shift to the left) -> the bits to keep


Recipe = tuple[Moves, int]  # the stored bits to XOR together, and the bits to flip afterwards


def repack_block(
    k: Kernel, tile: IntegerTile | GridTile, starts: Pointer, block_offset: Value, packed: Pointer
) -> None:
    words, halves = _grid_recipes(tile) if isinstance(tile, GridTile) else _block_recipes(tile)
    half_type = u16 if isinstance(tile, GridTile) else tile.half_type
    offsets = sorted({offset for moves, _ in words + halves for offset, _ in moves})
    transposed = k.scratch(u32, len(offsets) * tile.rows)
    with k.loop(tile.rows) as row:
        stored = Pointer.at(starts[row] + block_offset, packed.element)
        for index, offset in enumerate(offsets):
            (transposed + row)[index * tile.rows] = (stored + offset).cast(u32).load()
    with k.loop(0, tile.rows, k.isa.lanes) as row:
        source = {offset: (transposed + row + i * tile.rows).load(k.isa.lanes) for i, offset in enumerate(offsets)}
        for start, recipes in (((packed + tile.words_offset).cast(u32), words), (packed.cast(half_type), halves)):
            for index, (moves, flip) in enumerate(recipes):
                pieces = [moved(source[offset], left) & mask for (offset, left), mask in moves.items()]
                word = functools.reduce(Value.__xor__, pieces) ^ flip
                (start + row + index * tile.rows).store(word.to(start.element))


def _gathered(block_bytes: int, bits: Iterable[tuple[int, int]]) -> list[Recipe]:
    """Words out of (place among their bits, place in the stored block). Bits that share a place give their parity."""
    words: defaultdict[int, Moves] = defaultdict(lambda: defaultdict(int))
    for place, position in bits:
        word, target = divmod(place, 32)
        offset = min(position // 32 * 4, block_bytes - 4)
        words[word][offset, target - (position - 8 * offset)] |= 1 << target
    return [(words[word], 0) for word in range(len(words))]


def _positions(field: Field, element: int) -> list[int]:
    return [plane.positions[element] + bit for plane in field.planes for bit in range(plane.width)]


def _grid_recipes(tile: GridTile) -> tuple[list[Recipe], list[Recipe]]:
    format = tile.format
    bits: list[tuple[int, int]] = []

    def place_of_entry(first_word: int, width: int, entry: int) -> int:
        word, shift = divmod(entry // 2 * width, 16)
        return 32 * (first_word + word) + 16 * (entry % 2) + shift

    for entry in range(format.indices.count):
        for width, below, word in tile.index_planes:
            bits += enumerate(
                _positions(format.indices, entry)[below : below + width], place_of_entry(word, width, entry)
            )
    for index in range(tile.sub_blocks):
        bits += enumerate(_positions(format.scales, index), 32 * tile.first_scale_word + 4 * index)
    signs = format.signs.planes[0].positions
    if tile.signs_serve == "sub-blocks":
        bits += [(32 * tile.first_scale_word + 4 * index + 3, sign) for index, sign in enumerate(signs)]
    elif tile.signs_serve == "entries":
        bits += [(place_of_entry(tile.first_sign_word, 1, entry), sign) for entry, sign in enumerate(signs)]
    else:
        each = len(signs) * 8 // tile.columns  # stored for eight columns
        for place in range(tile.columns):
            run, column = divmod(paired_column(format.entry_columns, place), 8)
            stored = signs[run * each : (run + 1) * each]
            _, nibble, slot = tile.quad_place(place % GROUP // 4)
            target = 32 * (tile.first_sign_word + place // GROUP) + 8 * (place % 4) + 4 * nibble + slot
            bits += [(target, sign) for sign in stored[column : column + 1] or stored]
    return _gathered(format.block_bytes, bits), _gathered(format.block_bytes, enumerate(_positions(format.d, 0)))


def _block_recipes(tile: IntegerTile) -> tuple[list[Recipe], list[Recipe]]:
    """For the words of a tile, and for its halves."""
    format, words = tile.format, []
    for group in range(0, format.block, GROUP):
        quads = [(format.codes, list(range(first, first + 4))) for first in range(group, group + GROUP, 4)]
        words += _recipes(tile.codes, quads, format.block_bytes)
    quads = [
        (field, list(range(first, first + 4)))
        for field in (format.scales, format.mins)
        if field
        for first in range(0, field.count, 4)
    ]
    halves = [
        (32 * index + bit, 8 * offset + bit)
        for index, offset in enumerate(tile.half_offsets)
        for bit in range(tile.half_type.bits)
    ]
    return _recipes(tile.factors, quads, format.block_bytes) + words, _gathered(format.block_bytes, halves)


def _recipes(packing: PackedQuads, quads: list[Quad], block_bytes: int) -> list[Recipe]:
    moves: list[Moves] = [defaultdict(int) for _ in range(packing.words)]
    flips = [0] * packing.words
    for quad, (field, elements) in enumerate(quads):
        places = [(piece.word, piece.shift + bit) for piece in packing.pieces(quad) for bit in range(piece.width)]
        for (word, shift), *positions in zip(places, *(_positions(field, each) for each in elements), strict=True):
            nearest = min(positions) // 8
            for byte, position in enumerate(positions):
                # Elements that one load reaches share it, and usually one shift and one mask too.
                offset = min(nearest if position // 8 < nearest + 4 else position // 8, block_bytes - 4)
                target = 8 * byte + shift
                moves[word][offset, target - (position - 8 * offset)] |= 1 << target
        if field.twos_complement:
            word, shift = places[-1]
            flips[word] |= EVERY_BYTE << shift
    return list(zip(moves, flips, strict=True))
