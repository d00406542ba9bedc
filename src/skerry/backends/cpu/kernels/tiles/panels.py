"""What the tiles of every format have in common."""

from collections.abc import Callable
from dataclasses import dataclass

from skerry.backends.cpu.vector import InstructionSet, Pointer, Value, f32, from_bfloat, from_half, u16
from skerry.formats import FloatFormat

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


def read_floats(format: FloatFormat, start: Pointer, index: Value | int, lanes: int) -> Value:
    if format.dtype == "float32":
        return (start.cast(f32) + index).load(lanes)
    bits = (start.cast(u16) + index).load(lanes)
    return from_half(bits) if format.dtype == "float16" else from_bfloat(bits)
