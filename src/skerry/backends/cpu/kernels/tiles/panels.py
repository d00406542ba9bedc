"""What the tiles of every format have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from skerry.backends.cpu.vector import InstructionSet, Pointer, Value, f32, from_bfloat, from_half, u16
from skerry.formats import FloatFormat

ROW_VECTORS = 2
GROUP = 32  # columns: the fewest whose codes fill whole lanes at every width
SPAN = 256  # columns of a panel that are unpacked at once
EVERY_BYTE = 0x01010101


def panel_rows(isa: InstructionSet) -> int:
    return ROW_VECTORS * isa.lanes


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class Piece(NamedTuple):
    """Some neighbouring bits of a quad's integers."""

    word: int
    shift: int  # within each byte of the word
    below: int  # bits of the integers that earlier pieces hold
    width: int


@dataclass(frozen=True)
class PackedQuads:
    """Quads of small integers in 32-bit words. As many as fit lie whole, since those take the least work to extract.

    The others are poured into the bits that are left at the top of each byte.
    """

    bits: int
    quads: int

    @property
    def words(self) -> int:
        return -(-self.quads * self.bits // 8)

    def pieces(self, quad: int) -> list[Piece]:
        whole, spare = divmod(8, self.bits)
        if quad < whole * self.words:
            return [Piece(quad // whole, quad % whole * self.bits, 0, self.bits)]
        pieces, below = [], 0
        while below < self.bits:
            word, used = divmod((quad - whole * self.words) * self.bits + below, spare)
            pieces.append(Piece(word, 8 - spare + used, below, min(spare - used, self.bits - below)))
            below += pieces[-1].width
        return pieces

    def extract(self, read: Callable[[int], Value], quad: int) -> Value:
        return either(
            [
                moved(read(word), below - shift) & ((1 << width) - 1 << below) * EVERY_BYTE
                for word, shift, below, width in self.pieces(quad)
            ]
        )


def moved(word: Value, left: int) -> Value:
    return word << left if left > 0 else word >> -left if left else word


def either(pieces: list[Value]) -> Value:
    return pieces[0] if len(pieces) == 1 else pieces[0] | either(pieces[1:])


def read_floats(format: FloatFormat, start: Pointer, index: Value | int, lanes: int) -> Value:
    if format.dtype == "float32":
        return (start.cast(f32) + index).load(lanes)
    bits = (start.cast(u16) + index).load(lanes)
    return from_half(bits) if format.dtype == "float16" else from_bfloat(bits)
