"""The one resident copy of a model's weights."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from skerry.backends.cpu.first_touch import touch_on_nodes
from skerry.backends.cpu.kernels.repack import Grouping, Repack, repack
from skerry.backends.cpu.kernels.tiles import (
    Layout,
    Strip,
    column_order,
    layout_of,
    panel_rows,
    round_up,
    tile_of,
    tiles_in,
)
from skerry.backends.cpu.team import Team
from skerry.backends.cpu.vector import InstructionSet, compile_kernel
from skerry.formats import Format, GroupedFormat
from skerry.machine import reserve
from skerry.weights import Part, Weight, row_count
from skerry.weights.parts import bytes_to_read_a_row

_MAPPED_BYTES = 16 << 20  # of the file at a time, which bounds both the extra memory and the wait for Ctrl-C


@dataclass(frozen=True)
class PanelShape:
    layout: Layout
    tiles: int
    size: int


@dataclass(frozen=True)
class Packed:
    """A matrix, or one for each expert, as panels of tiles."""

    weight: Weight
    panel_rows: int
    panels: int
    shapes: tuple[PanelShape, ...]  # each only once
    shape_of: np.ndarray  # for each expert, its place in `shapes`
    matrices: np.ndarray  # an address for each expert; kernels assume nothing about where they lie

    @property
    def sizes(self) -> np.ndarray:
        """Each expert's bytes."""
        sizes: np.ndarray = np.array([shape.size * self.panels for shape in self.shapes])[self.shape_of]
        return sizes

    @property
    def nbytes(self) -> int:
        return int(self.sizes.sum())


class PackedWeights:
    """Matrices are planned one by one and then loaded together, into one stretch of memory."""

    def __init__(self, isa: InstructionSet) -> None:
        self.isa = isa
        self._packed: dict[Weight, Packed] = {}
        self._left: set[Weight] = set()
        self._fused: dict[Weight, tuple[int, int]] = {}  # the panels of its product that come before it, and in all
        self.nodes = np.ones(1, np.int64)  # of memory, among which `load` divides every product's panels

    def plan(self, weight: Weight) -> Packed:
        if weight not in self._packed:
            *experts, rows, columns = weight.shape
            matrices = np.zeros(math.prod(experts), np.int64)
            shapes: dict[PanelShape, int] = {}
            places = []
            for format, run in itertools.groupby(part.format for part in weight.parts):
                place = shapes.setdefault(self._panel_shape(format, columns), len(shapes))
                places += [place] * len(list(run))
            shape_of, height = (
                np.repeat(np.array(places, np.int32), len(matrices) // len(places)),
                panel_rows(self.isa),
            )
            self._packed[weight] = Packed(weight, height, -(-rows // height), tuple(shapes), shape_of, matrices)
        return self._packed[weight]

    def _panel_shape(self, format: Format, columns: int) -> PanelShape:
        layout = layout_of(format)
        tile = tile_of(layout, self.isa)
        tiles = tiles_in(tile, format, columns)
        return PanelShape(layout, tiles, tiles * tile.size)

    def fuse(self, weights: Sequence[Weight]) -> int:
        """Notes that one product runs through these weights' panels in turn, and gives how many those are."""
        *firsts, total = itertools.accumulate((self.plan(weight).panels for weight in weights), initial=0)
        self._fused |= {weight: (first, total) for weight, first in zip(weights, firsts, strict=True)}
        return total

    def leave_in_file(self, weight: Weight) -> Packed:
        """`load` passes it over. The caller packs its experts as they are needed, and sets their addresses."""
        self._left.add(weight)
        return self.plan(weight)

    def load(self, team: Team) -> None:
        wanted = [packed for weight, packed in self._packed.items() if weight not in self._left]
        sizes = [round_up(packed.nbytes, 64) for packed in wanted]
        self.nodes[0] = nodes = len(set(team.homes)) or 1
        self._memory = reserve(sum(sizes), huge_pages=nodes == 1)  # a node's part of an expert is less than a huge page
        start = self._memory.ctypes.data
        for packed, size in zip(wanted, sizes, strict=True):
            packed.matrices[:] = start + np.cumsum(packed.sizes) - packed.sizes
            start += size
        if nodes > 1:
            stretches = [[each for packed in wanted for each in self.on_node(packed, node)] for node in range(nodes)]
            touch_on_nodes(self.isa, team, stretches)
        for packed in wanted:
            self._fill(packed, team)

    def on_node(self, packed: Packed, node: int) -> list[tuple[int, int]]:
        """For each expert, the addresses at which the panels that this node's threads multiply start and stop."""
        before, total = self._fused.get(packed.weight, (0, packed.panels))
        edges = np.clip(total * np.array([node, node + 1]) // self.nodes[0] - before, 0, packed.panels)
        starts, stops = (packed.matrices + edge * (packed.sizes // packed.panels) for edge in edges)
        return list(zip(starts.tolist(), stops.tolist(), strict=True))

    def _fill(self, packed: Packed, team: Team) -> None:
        parts, rows = packed.weight.parts, packed.weight.shape[-2]
        kernels = [compile_kernel(self.isa, repack, shape.layout) for shape in packed.shapes]
        # Experts that end on a panel's edge lie as one tall matrix does, so a part needs no call for each.
        run = rows if rows % packed.panel_rows else None
        target = int(packed.matrices[0])
        for part, place in zip(parts, packed.shape_of[:: len(packed.matrices) // len(parts)].tolist(), strict=True):
            shape = packed.shapes[place]
            jobs = RepackJobs(part, shape)
            for stored in _pieces(part, run, packed.panel_rows):
                panels = -(-len(stored) // packed.panel_rows)
                team.run_kernel(kernels[place], jobs.job(stored, target), panels)
                target += panels * shape.size


class RepackJobs:
    """The records that `repack` takes for one part's rows. They point into this object."""

    def __init__(self, part: Part, shape: PanelShape) -> None:
        self._columns, self._panel_bytes = part.shape[-1], shape.size
        self._grouping: np.ndarray | int = 0
        if isinstance(shape.layout, Strip) and isinstance(format := part.format, GroupedFormat):
            self._order = column_order(format, shape.layout)
            self._grouping = Grouping.pack(
                order=self._order,
                tiles=shape.tiles,
                tiles_per_group=-(-min(format.group, self._columns) // shape.layout.columns),
                scales_offset=format.scales_offset,
                zeros_offset=format.zeros_offset,
            )

    def job(self, stored: np.ndarray, target: int) -> np.ndarray:
        return Repack.pack(
            stored=stored,
            rows=len(stored),
            columns=self._columns,
            row_bytes=stored.shape[1],
            packed=target,
            panel_bytes=self._panel_bytes,
            grouping=self._grouping,
        )


def _pieces(part: Part, run: int | None, multiple: int) -> Iterator[np.ndarray]:
    """The part's rows in small pieces that never cross the end of a run, and start on a `multiple` within it."""
    length = run or row_count(part)
    most = round_up(max(_MAPPED_BYTES // bytes_to_read_a_row(part), 1), multiple)
    for start in range(0, row_count(part), length):
        for first in range(start, start + length, most):
            yield part.rows(first, min(first + most, start + length))
