"""Tiles of the IQ formats.

Indices stay indices. Two neighbouring entries, a pair, take the halves of a lane, and looking them up gives each a
pattern: its codes in 16 bits. A shift and a mask then make a quad, of two columns from each entry, so activations are
written in the order of `paired_column`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from skerry.backends.cpu.kernels.tiles.panels import EVERY_BYTE, GROUP, either, moved
from skerry.backends.cpu.vector import Kernel, Pointer, Value, from_half, i32, u16, u32
from skerry.formats import GridFormat
from skerry.formats.grids import grid_codes

_EVERY_NIBBLE = 0x11111111


def paired_column(entry_columns: int, place: int) -> int:
    """The column that is multiplied at this place of a block."""
    pair, within = divmod(place, 2 * entry_columns)
    quad, byte = divmod(within, 4)
    return pair * 2 * entry_columns + byte * entry_columns // 2 + quad


@dataclass(frozen=True)
class GridTile:
    """d, then words of indices plane by plane, of signs and of 4-bit scales; each for every row.

    A sign for each column lies in its group's word as `quad_place` says. Those that the file leaves to parity are
    written out. A sign for each entry is one more plane of the pairs, and one for a sub-block is its scale's top bit.
    """

    format: GridFormat
    rows: int

    columns = 256
    steps = columns // GROUP
    halves = 1
    min_pairs = 0

    @property
    def sub_blocks(self) -> int:
        return self.format.scales.count

    @property
    def pairs(self) -> int:
        return self.format.indices.count // 2

    @property
    def group_pairs(self) -> int:
        return self.pairs // self.steps

    def quad_place(self, quad: int) -> tuple[int, int, int]:
        """For a quad of a group: its pair, the nibble of each byte that has its codes and signs, and its sign's bit."""
        share = self.format.entry_columns // 4  # codes in a nibble
        pair, place = divmod(quad, 2 * share)
        return pair, place // share, pair * share + place % share

    @property
    def code_bits(self) -> int:
        return (len(self.format.levels[0]) - 1).bit_length()

    @property
    def levels(self) -> tuple[int, ...]:
        return self.format.levels[0] + self.format.levels[1]

    @property
    def codebook(self) -> tuple[int, ...]:
        """The level of each code with its sign above it."""
        plus, minus = ((*levels, 0)[: 1 << self.code_bits] for levels in self.format.levels)
        return ((plus + minus) * 2)[:16]

    @functools.cached_property
    def patterns(self) -> list[int]:
        codes = grid_codes(self.format.name)
        patterns: list[int] = (codes << np.arange(0, 16, 16 // self.format.entry_columns)).sum(1).tolist()
        return patterns

    @property
    def signs_serve(self) -> Literal["columns", "entries", "sub-blocks"]:
        count = self.format.signs.count
        return "sub-blocks" if count == self.sub_blocks else "entries" if count == 2 * self.pairs else "columns"

    @property
    def index_planes(self) -> list[tuple[int, int, int]]:
        """The width of each plane, the bits below it, and its first word."""
        widths = [width for width in (8, 2, 1) if self.format.indices.bits & width]
        return [(width, sum(widths[:i]), sum(widths[:i]) * self.pairs // 16) for i, width in enumerate(widths)]

    @property
    def first_sign_word(self) -> int:
        return self.format.indices.bits * self.pairs // 16

    @property
    def first_scale_word(self) -> int:
        sign_words = {"columns": self.steps, "entries": self.pairs // 16, "sub-blocks": 0}
        return self.first_sign_word + sign_words[self.signs_serve]

    @property
    def words(self) -> int:
        return self.first_scale_word + self.sub_blocks // 8

    @property
    def words_offset(self) -> int:
        return 2 * self.rows

    @property
    def size(self) -> int:
        return self.words_offset + self.rows * 4 * self.words


class Patterns:
    """Scratch memory in which some rows' indices become their patterns, by the fastest way that was measured.

    Permutes win while registers hold the grid. Otherwise plain loads do, ahead of gather instructions. They run a group
    before their results are wanted, so that they overlap with the vector work.
    """

    def __init__(self, k: Kernel, tile: GridTile, lanes: int) -> None:
        self._k, self._tile, self._lanes = k, tile, lanes
        self._permutes = bool(k.isa.word_permute) and lanes == k.isa.lanes and tile.format.indices.bits <= 9
        self._indices, self._patterns = (k.scratch(u32[lanes], tile.pairs) for _ in range(2))

    def start(self, indices: Callable[[Value], list[Value]]) -> None:
        """Begin a tile, given a group's indices."""
        k, tile = self._k, self._tile
        with k.loop(tile.steps) as group:
            for pair, index in enumerate(indices(group)):
                place = group * tile.group_pairs + pair
                if self._permutes:
                    self._patterns[place] = k.isa.permute_words(tile.patterns, index).view(u32)
                else:
                    self._indices[place] = index.view(u32)
        if not self._permutes:
            with k.loop(tile.group_pairs) as place:
                self._load(place)

    def take(self, group: Value, pair: int) -> Value:
        """Each pair must be taken, and in order."""
        place = group * self._tile.group_pairs + pair
        if not self._permutes:
            with self._k.when(group < self._tile.steps - 1):
                self._load(place + self._tile.group_pairs)
        return self._patterns[place]

    def _load(self, pair: Value) -> None:
        low, high = (self._k.table(u32, [pattern << shift for pattern in self._tile.patterns]) for shift in (0, 16))
        indices, patterns = (self._indices + pair).cast(u32), (self._patterns + pair).cast(u32)
        for lane in range(self._lanes):
            both = indices[lane]
            patterns[lane] = low[both & 0xFFFF] | high[both >> 16]


class GridRows:
    """Reads `lanes` neighbouring rows of a grid tile. After `start`, the codes must be read in order."""

    def __init__(self, tile: GridTile, pointer: Pointer, row: Value | int, lanes: int, patterns: Patterns) -> None:
        self._tile, self._lanes, self._patterns = tile, lanes, patterns
        self._pair: Value  # the patterns that the latest quad came from
        self._words = (pointer + tile.words_offset).cast(u32) + row
        self._d = pointer.cast(u16) + row

    def _word(self, index: Value | int) -> Value:
        return (self._words + index * self._tile.rows).load(self._lanes)

    def _of_pair(self, first_word: int, width: int, group: Value, pair: int) -> Value:
        """A plane's bits for a pair of the group, in the halves of each lane."""
        bits = self._tile.group_pairs * width  # that a group takes of each half
        if bits >= 16:
            word = self._word(group * (bits // 16) + first_word + pair * width // 16)
        else:
            word = self._word((group * bits >> 4) + first_word) >> (group * bits & 15).to(u32)
        return word >> pair * width % 16 & ((1 << width) - 1) * 0x00010001

    def _indices(self, group: Value) -> list[Value]:
        """For each pair of the group, as uint16."""
        planes = self._tile.index_planes
        return [
            either([self._of_pair(word, width, group, pair) << below for width, below, word in planes]).view(u16)
            for pair in range(self._tile.group_pairs)
        ]

    def start(self) -> None:
        self._patterns.start(self._indices)

    def codes(self, group: Value | int, quad: int) -> Value:
        """For each of four columns, a byte that `look_up` takes as a place in the tile's codebook."""
        assert isinstance(group, Value)
        tile, (pair, nibble, slot) = self._tile, self._tile.quad_place(quad)
        if quad % (tile.format.entry_columns // 2) == 0:
            self._pair = self._patterns.take(group, pair)
        if tile.signs_serve == "columns":
            signs = moved(self._word(group + tile.first_sign_word), tile.code_bits - slot)
        elif tile.signs_serve == "entries":
            signs = (-self._of_pair(tile.first_sign_word, 1, group, pair).view(u16)).view(u32)
        else:
            signs = ((self._word(tile.first_scale_word) << (28 - 4 * group).to(u32)).view(i32) >> 31).view(u32)
        sign = _EVERY_NIBBLE << tile.code_bits
        codes = self._pair if tile.code_bits == 3 else self._pair >> 2 * (slot % 2) & sign - _EVERY_NIBBLE
        nibbles = (codes | signs & sign) >> 4 * nibble
        # 2-bit codes and their signs leave the top bit of the upper nibble clear.
        return nibbles if tile.code_bits == 2 and group.k.isa.look_up_wraps else nibbles & 0x0F * EVERY_BYTE

    def scale(self, sub_block: int) -> Value:
        word, nibble = divmod(sub_block, 8)
        stored = self._word(self._tile.first_scale_word + word) >> 4 * nibble & (1 << self._tile.format.scales.bits) - 1
        return (2 * stored + 1).view(i32)

    def scale_pair(self, low: int, high: int) -> Value:
        return self.scale(low) | self.scale(high) << 16

    def half(self, index: int) -> Value:
        return from_half(self._d.load(self._lanes)) * self._tile.format.unit
