"""The form in which each weight format takes its input, and the code that writes that form."""

from dataclasses import dataclass

from skerry.backends.cpu.kernels.tiles import GROUP, SPAN, Layout, Strip, paired_column
from skerry.backends.cpu.vector import (
    InstructionSet,
    Kernel,
    Pointer,
    Value,
    clip,
    concatenate,
    f32,
    i8,
    i16,
    i32,
    maximum,
    nearest_int,
    u8,
    where,
)
from skerry.formats import BlockFormat, FloatFormat, GridFormat

LARGEST_CODE = 127
PAIR_BIAS = 0x8000  # makes the low half of a lane unsigned
_LARGEST_PAIRED_LEVEL = 32  # with larger ones, too few inputs keep a sub-block's sum within 16 bits
_TOO_SMALL = 1e-30  # a block below this rounds to zeros, since its scale's inverse could overflow


@dataclass(frozen=True)
class Floats:
    """float32, with zeros up to a whole block."""

    block: int = GROUP

    @property
    def size(self) -> int:
        return 4 * self.block

    def write(self, k: Kernel, vectors: list[Value], target: Pointer) -> None:
        for index, vector in enumerate(vectors):
            (target.cast(f32) + index * k.isa.lanes).store(vector)


@dataclass(frozen=True)
class Bytes:
    """For each block: int8 codes, then a term for each sub-block if the format needs one, then a float32 scale.

    With `zero`, weights are multiplied as unsigned codes, and the term is the 32 bits that a sum must start from to
    take the zero point off again. With `sums`, it is the codes' int16 sum, which the weights' minima multiply.

    If `paired`, the block ends with its reach, an int32 that bounds any sub-block's sum once it is multiplied by the
    weights' largest level, and with `zero` also with the terms of each two sub-blocks in one lane, plus PAIR_BIAS.
    """

    block: int
    sub_block: int
    zero: int
    sums: bool
    entry_columns: int = 0  # of a grid, whose tiles take columns in an order of their own
    paired: bool = False

    @property
    def scale_offset(self) -> int:
        sub_blocks = self.block // self.sub_block
        return self.block + (4 * sub_blocks if self.zero else max(4, 2 * sub_blocks) if self.sums else 0)

    @property
    def reach_offset(self) -> int:
        return self.scale_offset + 4

    @property
    def pairs_offset(self) -> int:
        return self.reach_offset + (4 if self.paired else 0)

    @property
    def size(self) -> int:
        return self.pairs_offset + (2 * self.block // self.sub_block if self.paired and self.zero else 0)

    def write(self, k: Kernel, vectors: list[Value], target: Pointer) -> None:
        # As integers, magnitudes keep their order and NaN is the largest, so that it spreads to the result.
        largest = abs(vectors[0]).view(i32)
        for vector in vectors[1:]:
            largest = maximum(largest, abs(vector).view(i32))
        largest = largest.max().view(f32)
        (target + self.scale_offset).cast(f32).store(largest / LARGEST_CODE)
        inverse = where(largest > _TOO_SMALL, LARGEST_CODE / largest, 0.0)
        codes = [nearest_int(vector * inverse).to(i8) for vector in vectors]
        registers = [concatenate(codes[first : first + 4]) for first in range(0, len(codes), 4)]
        if self.entry_columns:
            order = [paired_column(self.entry_columns, place) for place in range(registers[0].lanes)]
            registers = [register.take(order) for register in registers]
        for index, register in enumerate(registers):
            (target.cast(i8) + index * register.lanes).store(register)
        if self.zero:
            (target + self.block).cast(i32).store((self._sums(k, registers) * -self.zero).view(i32))
        elif self.sums:
            sums = self._sums(k, registers)
            sums = sums[0::2] + sums[1::2] if sums.type.bits == 16 else sums.to(i16)
            if sums.lanes == 1:  # multiplied by a float, not by integer minima
                (target + self.block).cast(f32).store(sums.to(f32))
            else:
                (target + self.block).cast(i16).store(sums)
        if self.paired:
            self._write_pairing(k, registers, target)

    def _write_pairing(self, k: Kernel, registers: list[Value], target: Pointer) -> None:
        if self.zero:
            terms = self._sums(k, registers) * -self.zero
            (target + self.pairs_offset).cast(i32).store((terms[0::2] << 16) + terms[1::2] + PAIR_BIAS)
        reaches = self._sums(k, [abs(register) for register in registers])
        (target + self.reach_offset).cast(i32).store(reaches.max())

    def _sums(self, k: Kernel, registers: list[Value]) -> Value:
        """32 bits for each sub-block, as the instruction set's byte product would leave them in a lane."""
        lane = k.constant(i32[k.isa.lanes], 0).view(i16 if k.isa.byte_products == "pairs" else i32)
        ones = k.constant(u8[4 * k.isa.lanes], 1)
        whole = [register.take([i % register.lanes for i in range(ones.lanes)]) for register in registers]
        quads = concatenate([k.isa.dot_bytes(lane, ones, register).view(i32) for register in whole])[: self.block // 4]
        while quads.lanes > self.block // self.sub_block:
            quads = (quads[0::2].view(lane.type) + quads[1::2].view(lane.type)).view(i32)
        return quads.view(lane.type)


@dataclass(frozen=True)
class Repeated:
    """Several blocks, for a tile that is wider than one."""

    each: Bytes
    block: int

    @property
    def size(self) -> int:
        return self.block // self.each.block * self.each.size

    def write(self, k: Kernel, vectors: list[Value], target: Pointer) -> None:
        count = self.each.block // k.isa.lanes
        for index in range(self.block // self.each.block):
            self.each.write(k, vectors[index * count : (index + 1) * count], target + index * self.each.size)


@dataclass(frozen=True)
class TokenBytes:
    """For each block: int8 codes from -128 up, then as float32 their sum, and the whole token's scale and zero."""

    block: int

    @property
    def size(self) -> int:
        return self.block + 12

    def write(self, k: Kernel, vectors: list[Value], target: Pointer, scale: Value, zero: Value) -> None:
        total = k.constant(i32[k.isa.lanes], 0)
        for index, vector in enumerate(vectors):
            codes = nearest_int(clip(vector / scale + zero, -128.0, 127.0))
            (target.cast(i8) + index * k.isa.lanes).store(codes.to(i8))
            total += codes
        for index, number in enumerate((total.sum().to(f32), scale, zero)):
            (target + self.block).cast(f32)[index] = number


Encoding = Floats | Bytes | Repeated  # those that the values alone decide


def multiplies_signed(levels: tuple[int, ...], isa: InstructionSet) -> bool:
    """Levels that fill a byte cannot be unsigned codes, except where the byte product is made for those."""
    return _fills_a_byte(levels) and isa.byte_products != "unsigned"


def _fills_a_byte(levels: tuple[int, ...]) -> bool:
    return max(levels) - min(levels) > 127


def summed_columns(format: BlockFormat | GridFormat) -> int:
    """How many share one sum of products: a sub-block, or each group of a block that has none."""
    return min(format.sub_block, GROUP)


def quads_in_a_run(levels: tuple[int, ...], sub_block: int, isa: InstructionSet) -> int:
    """An int16 lane takes only so many pairs of products. It may wrap on the way, if the zero point brings it back."""
    fitting = 32767 // (2 * max(map(abs, levels)) * LARGEST_CODE)
    return min(sub_block // 4, 1 << fitting.bit_length() - 1) if isa.byte_products == "pairs" else sub_block // 4


def encoding_for(layout: Layout, isa: InstructionSet) -> Encoding | TokenBytes:
    if isinstance(layout, FloatFormat):
        return Floats()
    if isinstance(layout, Strip):
        if layout.element == "e4m3":
            return Floats(layout.columns)
        if layout.inputs != "blocks":
            return TokenBytes(layout.columns)
        return Repeated(Bytes(layout.step_columns, layout.step_columns, 0, sums=True), layout.columns)
    if isinstance(layout, GridFormat):
        levels = layout.levels[0] + layout.levels[1]
        run = 4 * quads_in_a_run(levels, layout.sub_block, isa)
        return Bytes(layout.block, run, -min(levels), False, layout.entry_columns)
    levels = layout.levels
    zero = 0 if multiplies_signed(levels, isa) else 128 if _fills_a_byte(levels) else -min(levels)
    # Sub-blocks of a whole group have half as many scales to save, and measured slower in pairs.
    narrow = 2 * layout.sub_block == GROUP and max(map(abs, levels)) <= _LARGEST_PAIRED_LEVEL
    paired = narrow and layout.block == SPAN and isa.byte_products == "unsigned"  # a span's one block decides
    summed = summed_columns(layout)
    run = 4 * quads_in_a_run(levels, summed, isa) if zero else summed  # each run takes its own zero point off
    return Bytes(layout.block, run, zero, sums=layout.dmin_offset is not None, paired=paired)


def encoded_bytes(encoding: Encoding | TokenBytes, columns: int) -> int:
    return -(-columns // encoding.block) * encoding.size
