"""What a number format's bits mean. Codecs, encoders and kernels are all driven by these descriptions."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Plane:
    """`width` bits of every element of a field. No element's bits straddle a byte."""

    width: int
    positions: tuple[int, ...]  # per element, the offset of its lowest bit from the start of the block

    @classmethod
    def of(cls, width: int, count: int, place: Callable[[int], tuple[int, int]]) -> "Plane":
        """Build a plane from a function that gives each element's byte and shift."""
        return cls(width, tuple(8 * byte + shift for byte, shift in map(place, range(count))))


@dataclass(frozen=True)
class Field:
    """An array of small integers in a block. Each stands for `unsigned element - zero`."""

    planes: tuple[Plane, ...]  # least significant first
    zero: int = 0
    twos_complement: bool = False  # flipping the stored top bit gives the unsigned element

    @property
    def bits(self) -> int:
        return sum(plane.width for plane in self.planes)

    @property
    def count(self) -> int:
        return len(self.planes[0].positions)

    @property
    def stored_flip(self) -> int:
        """What to XOR the stored bits with to get the unsigned element, and back."""
        return 1 << (self.bits - 1) if self.twos_complement else 0


@dataclass(frozen=True)
class BlockFormat:
    """An integer format in the canonical form.

    weight = d * scale[sub-block] * level[code] + min_sign * dmin * min[sub-block]

    `d` and `dmin` are float16. An absent `scales` or `mins` field counts as 1, and an absent `dmin` as 0.
    """

    name: str
    block_bytes: int
    codes: Field
    d_offset: int
    dmin_offset: int | None = None
    min_sign: int = -1
    scales: Field | None = None
    mins: Field | None = None
    codebook: tuple[int, ...] | None = None

    @property
    def block(self) -> int:
        """Columns in a block. Activations are rounded to int8 over blocks of the same width."""
        return self.codes.count

    @property
    def sub_block(self) -> int:
        return self.block // self.scales.count if self.scales else self.block

    @property
    def levels(self) -> tuple[int, ...]:
        """The signed integer that each code stands for."""
        return self.codebook or tuple(code - self.codes.zero for code in range(1 << self.codes.bits))


@dataclass(frozen=True)
class FloatFormat:
    """A float per weight. Activations stay float32."""

    name: str
    block_bytes: int
    dtype: str  # as torch names it
    largest: float

    @property
    def block(self) -> int:
        return 1


Format = BlockFormat | FloatFormat


def row_bytes(format: Format, columns: int) -> int:
    """Stored size of a row. `columns` must be a multiple of the format's block."""
    return columns // format.block * format.block_bytes


def bits_per_weight(format: Format) -> float:
    return 8 * format.block_bytes / format.block
