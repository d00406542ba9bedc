"""How a product is cut up among programs. The sizes were measured on an H100, and fit every card from sm_80 on."""

from collections.abc import Sequence
from typing import NamedTuple

from skerry.backends.triton.coverage import UNIT
from skerry.backends.triton.packing import Layout

_SHARED_MEMORY = 96 << 10  # a little under what the RTX 30 and 40 series give a program
_WORTH_REREADING = 1 << 26  # weights, over all tokens; beyond this the tensor cores win even for two tokens


class Tile(NamedTuple):
    """One program's share of a product, and what it runs on."""

    slots: int
    rows: int
    units: int
    warps: int = 4
    stages: int = 1
    registers: int | None = None


def vector_tile(layouts: Sequence[Layout], results: int, processors: int) -> Tile:
    """A warp takes 4 units of 8 or 16 rows. With few results, more warps share each row."""
    most_warps = 16 if results <= 16 * processors else 8 if results <= 512 * processors else 4
    warps = min(most_warps, next((warps for warps in (2, 4, 8) if layouts[0].units <= 4 * warps), 16))
    # Few registers let many warps wait for memory at once. Looking codes up needs more.
    registers = None if any(layout.codebook for layout in layouts) else 64
    return Tile(1, 8 if results <= 8 * processors else 16, 4 * warps, warps, 1, registers)


def dense_tile(layouts: Sequence[Layout], tokens: int, gated: bool, processors: int) -> Tile:
    rows = sum(layout.rows for layout in layouts) // (2 if gated else 1)
    if tokens == 1 or (tokens <= 4 and tokens * rows * layouts[0].columns <= _WORTH_REREADING):
        return vector_tile(layouts, tokens * rows, processors)
    if tokens > 64 and tokens * rows >= 128 * 128 * processors:
        return _pipelined(layouts, Tile(128, 64 if gated else 128, 2))
    if tokens > 16 and tokens * rows >= 32 * 64 * processors:
        return _pipelined(layouts, Tile(64, 64, 4))
    return _pipelined(layouts, Tile(16, 64, 4) if rows >= 64 * processors else Tile(16, 32, 8))


def grouped_tile(layouts: Sequence[Layout], slots_per_expert: float, gated: bool) -> Tile:
    if slots_per_expert > 64:
        return _pipelined(layouts, Tile(128, 64 if gated else 128, 2))
    return Tile(64, 128, 4) if slots_per_expert > 12 else Tile(16, 64, 4)


def _pipelined(layouts: Sequence[Layout], tile: Tile) -> Tile:
    """Load up to three steps ahead, as far as shared memory allows."""
    decoded = tile.rows * tile.units * UNIT * 2
    stage = tile.units * (tile.rows * 4 * (1 + max(layout.words for layout in layouts)) + tile.slots * UNIT * 2)
    return tile._replace(stages=max(1, min(3, (_SHARED_MEMORY - decoded) // stage)))
