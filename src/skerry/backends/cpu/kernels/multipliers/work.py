"""What the product hands to a multiplier, and where a multiplier keeps what it has unpacked."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from skerry.backends.cpu.kernels.tiles import ROW_VECTORS
from skerry.backends.cpu.vector import Kernel, Pointer, Value, Variable, i32

Cell = tuple[int, int]  # token, row vector


@dataclass(frozen=True)
class TileWork:
    packed: Pointer
    slot: Value | int  # where `unpack` left its scales
    unpacked: bool  # whether its codes are there too
    inputs: list[Pointer]  # each token's block
    prefetch: Callable[[Value | int], None]  # to call once for each group of columns, with its index in the tile
    paired: bool = False  # whether to take the short cut that `Multiplier.pairable` allows, if there is one


class Multiplier(ABC):
    @abstractmethod
    def unpack(self, packed: Pointer, slot: Value | int, codes: bool) -> None:
        """Make a tile ready in a slot of scratch memory: its scales, and its codes if asked."""

    @abstractmethod
    def accumulate(self, work: TileWork, totals: dict[Cell, Variable]) -> None:
        """Add a tile's products. Each total is read once and then written once."""

    def unpack_and_accumulate(self, work: TileWork, totals: dict[Cell, Variable]) -> None:
        """For the first tokens that meet a tile, which leave it unpacked for the others."""
        self.unpack(work.packed, work.slot, codes=True)
        self.accumulate(work, totals)

    def pairable(self, blocks: list[Pointer]) -> Value | None:
        """Whether these inputs keep every sub-block's sum within 16 bits. None if nothing depends on that."""
        return None


class Slots:
    """Scratch memory for unpacked tiles. A slot is a run of registers, each there for every row vector."""

    def __init__(self, k: Kernel, slots: int, registers: int) -> None:
        self._stride = registers * ROW_VECTORS
        self._scratch = k.scratch(i32[k.isa.lanes], slots * self._stride)

    def __call__(self, slot: Value | int, index: Value | int, r: int) -> Pointer:
        return self._scratch + slot * self._stride + index * ROW_VECTORS + r
