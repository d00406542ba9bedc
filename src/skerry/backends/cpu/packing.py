"""The one resident copy of a model's weights."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from skerry.backends.cpu.kernels.repack import Repack, repack
from skerry.backends.cpu.kernels.tiles import round_up, tile_of, tiles_in
from skerry.backends.cpu.team import Team
from skerry.backends.cpu.vector import InstructionSet, compile_kernel
from skerry.formats import row_bytes
from skerry.machine import reserve
from skerry.weights import Part, Weight, row_count

_MAPPED_BYTES = 32 << 20  # of the file at a time, which bounds both the extra memory and the wait for Ctrl-C


@dataclass(frozen=True)
class Packed:
    """A matrix, or one for each expert, as panels of tiles."""

    weight: Weight
    panel_rows: int
    panels: int
    tiles: int
    panel_bytes: int
    matrices: np.ndarray  # an address for each expert; kernels assume nothing about where they lie

    @property
    def nbytes(self) -> int:
        return len(self.matrices) * self.panels * self.panel_bytes


class PackedWeights:
    """Matrices are planned one by one and then loaded together, into one stretch of memory."""

    def __init__(self, isa: InstructionSet) -> None:
        self._isa = isa
        self._packed: dict[Weight, Packed] = {}

    def plan(self, weight: Weight) -> Packed:
        if weight not in self._packed:
            *experts, rows, columns = weight.shape
            tile = tile_of(weight.format, self._isa)
            tiles, matrices = tiles_in(tile, columns), np.zeros(math.prod(experts), np.int64)
            self._packed[weight] = Packed(weight, tile.rows, -(-rows // tile.rows), tiles, tiles * tile.size, matrices)
        return self._packed[weight]

    def load(self, team: Team) -> None:
        sizes = [round_up(packed.nbytes, 64) for packed in self._packed.values()]
        self._memory = reserve(sum(sizes), huge_pages=True)
        start = self._memory.ctypes.data
        for packed, size in zip(self._packed.values(), sizes, strict=True):
            packed.matrices[:] = start + np.arange(len(packed.matrices)) * packed.panels * packed.panel_bytes
            self._fill(packed, team)
            start += size

    def _fill(self, packed: Packed, team: Team) -> None:
        kernel = compile_kernel(self._isa, repack, packed.weight.format)
        rows, columns = packed.weight.shape[-2:]
        # Experts that end on a panel's edge lie as one tall matrix does, so a part needs no call for each.
        run = rows if rows % packed.panel_rows else None
        target = int(packed.matrices[0])
        for stored in _pieces(packed.weight.parts, run, packed.panel_rows):
            panels = -(-len(stored) // packed.panel_rows)
            job = Repack.pack(
                stored=stored, rows=len(stored), columns=columns, packed=target, panel_bytes=packed.panel_bytes
            )
            team.run_kernel(kernel, job, panels)
            target += panels * packed.panel_bytes


def _pieces(parts: Sequence[Part], run: int | None, multiple: int) -> Iterator[np.ndarray]:
    """The parts' rows in small pieces that never cross the end of a run, and start on a `multiple` within it."""
    for part in parts:
        length = run or row_count(part)
        most = round_up(max(_MAPPED_BYTES // row_bytes(part.format, part.shape[-1]), 1), multiple)
        for start in range(0, row_count(part), length):
            for first in range(start, start + length, most):
                yield part.rows(first, min(first + most, start + length))
