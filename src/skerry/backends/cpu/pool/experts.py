"""A layer's experts as the pool sees them: how large each is, and the pieces in which it is read."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from skerry.backends.cpu.kernels.tiles import round_up
from skerry.backends.cpu.packing import Packed, PackedWeights
from skerry.backends.cpu.vector import best_instruction_set
from skerry.checkpoints import StoredTensor
from skerry.formats import row_bytes
from skerry.layers.feedforward import RoutedExperts
from skerry.machine import DIRECT_ALIGNMENT
from skerry.weights import Part
from skerry.weights.parts import bytes_to_read_a_row

_PIECE_BYTES = 1 << 20  # enough for a disk's full speed, and a large expert still keeps every reader busy


class Piece(NamedTuple):
    """Whole panels of one expert's matrix."""

    packed: Packed
    place: int  # among the matrix's shapes
    part: Part
    first: int  # of the part's rows
    stop: int
    target: int  # an address


class StoredExperts:
    def __init__(self, layer: RoutedExperts, weights: PackedWeights) -> None:
        self.layer, experts = layer, layer.experts
        self.matrices = [weights.leave_in_file(linear.weight) for linear in (experts.gate, experts.up, experts.down)]
        sizes = np.array([-(-packed.sizes // 64) * 64 for packed in self.matrices])
        self._offsets: list[list[int]] = (np.cumsum(sizes, axis=0) - sizes).T.tolist()
        self.sizes: np.ndarray = -(-sizes.sum(axis=0) // DIRECT_ALIGNMENT) * DIRECT_ALIGNMENT

    @property
    def reader_bytes(self) -> int:
        """The most memory that reading a piece takes."""
        return 2 * DIRECT_ALIGNMENT + max(
            _piece_rows(packed, part) * bytes_to_read_a_row(part)
            for packed in self.matrices
            for part in {(type(part), part.format.name): part for part in packed.weight.parts}.values()
        )

    def place(self, expert: int, address: int) -> Iterator[Piece]:
        """Points the kernels at `address`, and gives what must be packed there."""
        for packed, offset in zip(self.matrices, self._offsets[expert], strict=True):
            packed.matrices[expert] = address + offset
            parts, rows, place = packed.weight.parts, packed.weight.shape[-2], int(packed.shape_of[expert])
            index, before = divmod(expert, len(packed.matrices) // len(parts))
            step, start = _piece_rows(packed, parts[index]), before * rows
            for first in range(0, rows, step):
                target = address + offset + first // packed.panel_rows * packed.shapes[place].size
                yield Piece(packed, place, parts[index], start + first, start + min(first + step, rows), target)


def _piece_rows(packed: Packed, part: Part) -> int:
    """A derived matrix is one piece, since its rows may be columns in the file."""
    rows = packed.weight.shape[-2]
    if not isinstance(part, StoredTensor):
        return rows
    pieces = -(-rows * row_bytes(part.format, part.shape[-1]) // _PIECE_BYTES)
    return round_up(-(-rows // pieces), packed.panel_rows)


def largest_expert(layers: Sequence[StoredExperts]) -> int:
    return max(int(layer.sizes.max()) for layer in layers)


def least_pool_bytes(layers: Sequence[RoutedExperts]) -> int:
    """One expert at a time, and one reader."""
    weights = PackedWeights(best_instruction_set())
    stored = [StoredExperts(layer, weights) for layer in layers]
    return largest_expert(stored) + max(layer.reader_bytes for layer in stored)
