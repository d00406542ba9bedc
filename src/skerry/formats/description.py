"""What a number format's bits mean. Codecs, encoders and kernels are all driven by these descriptions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np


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
    d_is_exponent: bool = False  # `d` is instead one byte, and stands for 2 ** (byte - 128)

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


@dataclass(frozen=True)
class GridFormat:
    """Blocks of 256 in which each index names an entry of a grid: the codes of four or eight columns.

    weight = d * unit * (2 * scale[sub-block] + 1) * levels[sign][code]

    `d` holds the bits of a float16. A sign serves one column or a run of them. Where a block has 224 signs, every
    eighth is left out, and is the parity of the seven before it.
    """

    name: str
    block_bytes: int
    levels: tuple[tuple[int, ...], tuple[int, ...]]
    unit: float
    d: Field
    scales: Field
    indices: Field
    signs: Field

    @property
    def block(self) -> int:
        return 256

    @property
    def sub_block(self) -> int:
        return self.block // self.scales.count

    @property
    def entry_columns(self) -> int:
        return self.block // self.indices.count

    @property
    def omits_signs(self) -> bool:
        return self.signs.count == 224


@dataclass(frozen=True)
class InputRounding:
    """W8A8: a token is rounded to int8 as a whole before the product, as compressed-tensors defines it.

    x = (clip(round(x / scale + zero), -128, 127) - zero) * scale, with ties to even

    Without `static`, each token sets its own. If symmetric, scale = max |x| / 127.5 and zero = 0. If not, the range
    is widened to hold 0, scale = (max - min) / 255 and zero = round(-128 - min / scale).
    """

    symmetric: bool = True
    static: Callable[[], tuple[float, int]] | None = None  # reads the scale, above 0, and the zero, from -128 to 127


@dataclass(frozen=True)
class GroupedFormat:
    """A matrix of a GPTQ, AWQ, AutoRound, compressed-tensors or FP8 checkpoint. Its block is a whole row.

    weight = scale[group] * (code - zero[group]), or for "e4m3", scale[group] * the code as an 8-bit float

    `formats.grouped_rows` makes the stored rows, which hold:
    - The codes, unsigned and in the matrix's own column order, as one little-endian stream of bits that is filled
      up to whole 32-bit words. That is a column of GPTQ's `qweight`, at 3 bits too. For int8, flip the top bit.
    - A scale for each group, of any sign. Scales that rows share, by block or by tensor, are repeated in each row.
    - With `zero_points`, a byte for each group: the true zero, as an unsigned code. Without, it is 2 ** (bits - 1).

    What a matrix has beside its rows is read by a function, once it is needed. Such a format belongs to one matrix,
    so each expert is a `Part` with a format of its own. Whoever reads a file checks what these functions return.
    """

    element: Literal["int2", "int3", "int4", "int8", "e4m3"]
    columns: int
    group: int  # columns that share a scale, from 1 up; the last group may be short. By channel or tensor: `columns`
    scale: FloatFormat
    zero_points: bool = False
    # Act-order: reads `g_idx`, the group of each column. Sorted, it must equal arange(columns) // group.
    column_groups: Callable[[], np.ndarray] | None = None
    input_rounding: InputRounding | None = None  # for integers. Without it they take int8 per 32; "e4m3" takes floats

    @property
    def name(self) -> str:
        kind = "FP8" if self.element == "e4m3" else f"W{self.bits}A{8 if self.input_rounding else 16}"
        return kind if self.groups == 1 else f"{kind}_G{self.group}"

    @property
    def bits(self) -> int:
        return 8 if self.element == "e4m3" else int(self.element[-1])

    @property
    def groups(self) -> int:
        return -(-self.columns // self.group)

    @property
    def scales_offset(self) -> int:
        return -(-self.columns * self.bits // 32) * 4

    @property
    def zeros_offset(self) -> int:
        return self.scales_offset + self.groups * self.scale.block_bytes

    @property
    def block(self) -> int:
        return self.columns

    @property
    def block_bytes(self) -> int:
        return self.zeros_offset + self.groups * self.zero_points


@dataclass(frozen=True)
class GroupedScheme:
    """What a user asks for with a name such as W4A16. It gives a `GroupedFormat` for a matrix of any width."""

    element: Literal["int2", "int3", "int4", "int8", "e4m3"]
    group: int | None  # None for one scale in each row
    zero_points: bool = False
    activations: Literal["dynamic", "static"] | None = None  # how W8A8 finds the scale of its input
    scale: FloatFormat | None = None  # the type of its scales, where a kind of file needs a certain one


Format: TypeAlias = BlockFormat | FloatFormat | GridFormat | GroupedFormat


def row_bytes(format: Format, columns: int) -> int:
    """Stored size of a row. `columns` must be a multiple of the format's block."""
    return columns // format.block * format.block_bytes


def bits_per_weight(format: Format) -> float:
    return 8 * format.block_bytes / format.block
