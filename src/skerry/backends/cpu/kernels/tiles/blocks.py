"""Tiles of floats, and of GGUF's integer blocks."""

from dataclasses import dataclass

from skerry.backends.cpu.kernels.tiles.panels import GROUP, SPAN, PackedQuads, read_floats
from skerry.backends.cpu.vector import Pointer, Type, Value, f32, from_half, i16, i32, maximum, u8, u16, u32
from skerry.errors import SkerryError
from skerry.formats import BlockFormat, FloatFormat


def _unmet_need(format: BlockFormat) -> str | None:
    """What the kernels take, if the format is something else."""
    codes, scales, mins = format.codes, format.scales, format.mins
    if format.block % GROUP or SPAN % format.block:
        return "blocks of 32, 64, 128 or 256 columns"
    if any(field.bits > 8 for field in (codes, scales, mins) if field):
        return "codes, scales and minima of up to 8 bits"
    if format.codebook and not len(format.codebook) == 1 << codes.bits <= 16:
        return "a codebook with a level for every code, and up to 16"
    if min(format.levels) < -128 or max(format.levels) > 127:
        return "levels from -128 to 127"
    if scales and (format.block not in (16 * scales.count, GROUP * scales.count) or scales.count % 4):
        return "a scale for every 16 or 32 columns, and at least four in a block"
    if format.dmin_offset is None:
        return "minima only with a dmin" if mins else None
    if min(format.levels) or format.d_is_exponent:
        return "a dmin only with levels that start at 0 and a float16 d"
    if (scales and (scales.count, scales.bits)) != (mins and (mins.count, mins.bits)):
        return "a dmin only with as many minima as scales, of the same width"
    return "a dmin without minima only in blocks of 32 columns" if not mins and format.block > GROUP else None


@dataclass(frozen=True)
class IntegerTile:
    """Halves of d then dmin, words of scales then minima, and words of codes group by group; each for every row.

    That is the order in which a product reads them.
    """

    format: BlockFormat
    rows: int

    def __post_init__(self) -> None:
        if need := _unmet_need(self.format):
            raise SkerryError(f"The CPU kernels cannot run the format {self.format.name}. They take {need}.")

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
        """Repeated to fill the 16 places of a look-up."""
        return self.format.codebook and (self.format.codebook * 8)[:16]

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
    def codes(self) -> PackedQuads:
        """Of one group."""
        return PackedQuads(self.format.codes.bits, GROUP // 4)

    @property
    def factors(self) -> PackedQuads:
        """Scales, then minima. A format's minima have the same width as its scales."""
        fields = [field for field in (self.format.scales, self.format.mins) if field]
        return PackedQuads(fields[0].bits if fields else 8, len(fields) * self.sub_blocks // 4)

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
        self._factors: dict[int, Value] = {}
        self._words = (pointer + tile.words_offset).cast(u32) + row
        self._halves = pointer.cast(tile.half_type) + row

    def _word(self, first: Pointer, index: int) -> Value:
        return (first + index * self._tile.rows).load(self._lanes)

    def codes(self, group: Value | int, quad: int) -> Value:
        """A byte for each of four columns."""
        first = self._words + (group * self._tile.codes.words + self._tile.factors.words) * self._tile.rows
        return self._tile.codes.extract(lambda index: self._word(first, index), quad)

    def _factor_bytes(self, quad: int, places: tuple[int | None, ...]) -> Value:
        """In each lane, these bytes of a quad of factors, or zeros for None. That is one byte shuffle."""
        if quad not in self._factors:  # LLVM would extract it again after every store
            self._factors[quad] = self._tile.factors.extract(lambda index: self._word(self._words, index), quad)
        found = self._factors[quad].view(u8)
        picks = [
            found.lanes if place is None else lane + place for lane in range(0, found.lanes, 4) for place in places
        ]
        return found.take(picks, found.k.constant(found.type, 0)).view(i32)

    def scale(self, sub_block: int) -> Value:
        assert self._tile.format.scales
        return self._factor_bytes(sub_block // 4, (sub_block % 4, None, None, None)) - self._tile.format.scales.zero

    def scale_pair(self, low: int, high: int) -> Value:
        """Two scales of the same four sub-blocks, as the halves of each lane."""
        assert self._tile.format.scales and low // 4 == high // 4
        both = self._factor_bytes(low // 4, (low % 4, None, high % 4, None))
        return (both.view(i16) - self._tile.format.scales.zero).view(i32)

    def min_pair(self, pair: int) -> Value:
        """The minima of two neighbouring sub-blocks, as the halves of each lane."""
        first = 2 * (pair % 2)
        return self._factor_bytes(self._tile.sub_blocks // 4 + pair // 2, (first, None, first + 1, None))

    def half(self, index: int) -> Value:
        """d (0) or dmin (1), with its sign, so that the minima's term is always added."""
        bits = (self._halves + index * self._tile.rows).load(self._lanes)
        if self._tile.format.d_is_exponent:
            return (maximum(bits.to(i32) - 1, 0) << 23).view(f32)  # the two subnormal scales count as 0
        value = from_half(bits)
        return -value if index and self._tile.format.min_sign < 0 else value
