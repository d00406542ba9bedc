"""Tiles of floats, and of GGUF's integer blocks."""

from dataclasses import dataclass

from skerry.backends.cpu.kernels.tiles.panels import GROUP, BitPlanes, read_floats
from skerry.backends.cpu.vector import Pointer, Type, Value, f32, from_half, i32, maximum, u8, u16, u32
from skerry.formats import BlockFormat, FloatFormat


@dataclass(frozen=True)
class IntegerTile:
    """Halves of d then dmin, words of scales then minima, and words of codes group by group; each for every row.

    That is the order in which a product reads them.
    """

    format: BlockFormat
    rows: int

    @property
    def columns(self) -> int:
        return self.format.block

    @property
    def steps(self) -> int:
        return self.columns // GROUP

    @property
    def levels(self) -> tuple[int, ...]:
        return self.format.levels

    @property
    def codebook(self) -> tuple[int, ...] | None:
        return self.format.codebook

    @property
    def min_pairs(self) -> int:
        return self.sub_blocks // 2 if self.format.mins else 0

    @property
    def halves(self) -> int:
        return len(self.half_offsets)

    @property
    def half_type(self) -> Type:
        return u8 if self.format.d_is_exponent else u16

    @property
    def sub_blocks(self) -> int:
        return self.format.block // self.format.sub_block

    @property
    def codes(self) -> BitPlanes:
        """Of one group."""
        return BitPlanes(tuple(plane.width for plane in self.format.codes.planes), GROUP // 4)

    @property
    def factors(self) -> BitPlanes:
        """Scales, then minima. A format's minima have the same planes as its scales."""
        fields = [field for field in (self.format.scales, self.format.mins) if field]
        widths = tuple(plane.width for plane in fields[0].planes) if fields else ()
        return BitPlanes(widths, len(fields) * self.sub_blocks // 4)

    @property
    def half_offsets(self) -> list[int]:
        """Where the stored block has d and dmin."""
        return [offset for offset in (self.format.d_offset, self.format.dmin_offset) if offset is not None]

    @property
    def words_offset(self) -> int:
        return self.rows * self.half_type.size * self.halves

    @property
    def words(self) -> int:
        return self.factors.words + self.steps * self.codes.words

    @property
    def size(self) -> int:
        return self.words_offset + self.rows * 4 * self.words


@dataclass(frozen=True)
class FloatTile:
    """Column after column. Columns past the end of the matrix are zero."""

    format: FloatFormat
    rows: int

    @property
    def columns(self) -> int:
        return GROUP

    @property
    def steps(self) -> int:
        return 1

    @property
    def size(self) -> int:
        return self.rows * self.columns * self.format.block_bytes

    def read(self, tile: Pointer, column: Value | int, row: Value | int, lanes: int) -> Value:
        return read_floats(self.format, tile, column * self.rows + row, lanes)


class TileRows:
    """Reads `lanes` neighbouring rows of an integer tile."""

    def __init__(self, tile: IntegerTile, pointer: Pointer, row: Value | int, lanes: int) -> None:
        self._tile, self._lanes = tile, lanes
        self._words = (pointer + tile.words_offset).cast(u32) + row
        self._halves = pointer.cast(tile.half_type) + row

    def _word(self, first: Pointer, index: int) -> Value:
        return (first + index * self._tile.rows).load(self._lanes)

    def codes(self, group: Value | int, quad: int) -> Value:
        """A byte for each of four columns."""
        first = self._words + (group * self._tile.codes.words + self._tile.factors.words) * self._tile.rows
        return self._tile.codes.extract(lambda index: self._word(first, index), quad)

    def _factors(self, quad: int) -> Value:
        return self._tile.factors.extract(lambda index: self._word(self._words, index), quad)

    def scale(self, sub_block: int) -> Value:
        assert self._tile.format.scales
        element = self._factors(sub_block // 4) >> 8 * FACTOR_ORDER[sub_block % 4] & 0xFF
        return element.view(i32) - self._tile.format.scales.zero

    def min_pair(self, pair: int) -> Value:
        """The minima of two neighbouring sub-blocks, as the halves of each lane."""
        return (self._factors(self._tile.sub_blocks // 4 + pair // 2) >> 8 * (pair % 2) & 0x00FF00FF).view(i32)

    def half(self, index: int) -> Value:
        """d (0) or dmin (1), with its sign, so that the minima's term is always added."""
        bits = (self._halves + index * self._tile.rows).load(self._lanes)
        if self._tile.format.d_is_exponent:
            return (maximum(bits.to(i32) - 1, 0) << 23).view(f32)  # the two subnormal scales count as 0
        value = from_half(bits)
        return -value if index and self._tile.format.min_sign < 0 else value


# The byte of its quad that each scale or minimum takes. With this order one mask picks out a pair of neighbours.
FACTOR_ORDER = (0, 2, 1, 3)
