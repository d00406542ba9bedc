"""How weights lie in memory for the kernels, worked out from a format's description.

A matrix is a run of panels. A panel is two vectors' worth of rows, and a run of tiles, one for each block of
columns. Every 32-bit lane of a tile belongs to one row, so products need no horizontal sums. A lane's four bytes
serve four neighbouring columns: a quad. Codes keep their stored width.
"""

from collections.abc import Callable
from dataclasses import dataclass

from skerry.backends.cpu.vector import InstructionSet, Pointer, Value, f32, from_bfloat, from_half, i32, u16, u32
from skerry.errors import SkerryError
from skerry.formats import MXFP4, BlockFormat, FloatFormat, Format

ROW_VECTORS = 2
GROUP = 32  # columns: the fewest whose codes fill whole lanes at every width
EVERY_BYTE = 0x01010101


def panel_rows(isa: InstructionSet) -> int:
    return ROW_VECTORS * isa.lanes


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


@dataclass(frozen=True)
class BitPlanes:
    """Quads of small integers in 32-bit words, plane after plane."""

    widths: tuple[int, ...]
    quads: int

    @property
    def words(self) -> int:
        return self._first_word(len(self.widths))

    def _first_word(self, plane: int) -> int:
        return sum(-(-self.quads * width // 8) for width in self.widths[:plane])

    def place(self, plane: int, quad: int) -> tuple[int, int]:
        """The word that holds this plane of a quad, and the shift within each byte."""
        word, shift = divmod(quad * self.widths[plane], 8)
        return self._first_word(plane) + word, shift

    def extract(self, word: Callable[[int], Value], quad: int) -> Value:
        pieces, below = [], 0
        for plane, width in enumerate(self.widths):
            index, shift = self.place(plane, quad)
            pieces.append(moved(word(index), below - shift) & ((1 << width) - 1 << below) * EVERY_BYTE)
            below += width
        return either(pieces)


def moved(word: Value, left: int) -> Value:
    return word << left if left > 0 else word >> -left if left else word


def either(pieces: list[Value]) -> Value:
    return pieces[0] if len(pieces) == 1 else pieces[0] | either(pieces[1:])


@dataclass(frozen=True)
class IntegerTile:
    """Words of codes group by group, words of scales then minima, and halves of d then dmin; each for every row."""

    format: BlockFormat
    rows: int

    @property
    def columns(self) -> int:
        return self.format.block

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
    def first_factor_word(self) -> int:
        return self.columns // GROUP * self.codes.words

    @property
    def words(self) -> int:
        return self.first_factor_word + self.factors.words

    @property
    def size(self) -> int:
        return self.rows * (4 * self.words + 2 * len(self.half_offsets))


@dataclass(frozen=True)
class FloatTile:
    """Column after column. Columns past the end of the matrix are zero."""

    format: FloatFormat
    rows: int

    @property
    def columns(self) -> int:
        return GROUP

    @property
    def size(self) -> int:
        return self.rows * self.columns * self.format.block_bytes

    def read(self, tile: Pointer, column: Value | int, row: Value | int, lanes: int) -> Value:
        if self.format.dtype == "float32":
            return (tile.cast(f32) + column * self.rows + row).load(lanes)
        bits = (tile.cast(u16) + column * self.rows + row).load(lanes)
        return from_half(bits) if self.format.dtype == "float16" else from_bfloat(bits)


Tile = IntegerTile | FloatTile


def tile_of(format: Format, isa: InstructionSet) -> Tile:
    rows = panel_rows(isa)
    if not isinstance(format, BlockFormat | FloatFormat) or format is MXFP4:
        raise SkerryError(f"The CPU kernels do not run {format.name}. Use the torch backend.")
    return IntegerTile(format, rows) if isinstance(format, BlockFormat) else FloatTile(format, rows)


def tiles_in(tile: Tile, columns: int) -> int:
    return -(-columns // tile.columns)


class TileRows:
    """Reads `lanes` neighbouring rows of an integer tile."""

    def __init__(self, tile: IntegerTile, pointer: Pointer, row: Value | int, lanes: int) -> None:
        self._tile, self._lanes = tile, lanes
        self._words = pointer.cast(u32) + row
        self._halves = (pointer + 4 * tile.words * tile.rows).cast(u16) + row

    def _word(self, first: Pointer, index: int) -> Value:
        return (first + index * self._tile.rows).load(self._lanes)

    def codes(self, group: Value | int, quad: int) -> Value:
        """A byte for each of four columns."""
        first = self._words + group * (self._tile.codes.words * self._tile.rows)
        return self._tile.codes.extract(lambda index: self._word(first, index), quad)

    def _factors(self, quad: int) -> Value:
        first = self._words + self._tile.first_factor_word * self._tile.rows
        return self._tile.factors.extract(lambda index: self._word(first, index), quad)

    def scale(self, sub_block: int) -> Value:
        assert self._tile.format.scales
        element = self._factors(sub_block // 4) >> 8 * FACTOR_ORDER[sub_block % 4] & 0xFF
        return element.view(i32) - self._tile.format.scales.zero

    def min_pair(self, pair: int) -> Value:
        """The minima of two neighbouring sub-blocks, as the halves of each lane."""
        return (self._factors(self._tile.sub_blocks // 4 + pair // 2) >> 8 * (pair % 2) & 0x00FF00FF).view(i32)

    def half(self, index: int) -> Value:
        """d (0) or dmin (1), with its sign, so that the minima's term is always added."""
        value = from_half((self._halves + index * self._tile.rows).load(self._lanes))
        return -value if index and self._tile.format.min_sign < 0 else value


# The byte of its quad that each scale or minimum takes. With this order one mask picks out a pair of neighbours.
FACTOR_ORDER = (0, 2, 1, 3)
