"""Stored rows to panels of tiles, at load."""

from skerry.backends.cpu.kernels.repack.blocks import repack_block
from skerry.backends.cpu.kernels.repack.grouped import Grouping, repack_grouped
from skerry.backends.cpu.kernels.tiles import GROUP, FloatTile, GroupedTile, Layout, tile_of
from skerry.backends.cpu.vector import Kernel, Pointer, Record, address, integer, minimum, u16, u32

__all__ = ["Grouping", "Repack", "repack"]


class Repack(Record):
    stored = address()
    rows = integer()
    columns = integer()
    row_bytes = integer()
    packed = address()  # zeroed
    panel_bytes = integer()
    grouping = address()  # for a grouped format


def repack(k: Kernel, layout: Layout) -> None:
    """One item is one panel. The last panel is filled up with copies of the last row."""
    job, panel = Repack(k.pointer()), k.integer()
    tile = tile_of(layout, k.isa)
    starts = k.scratch(panel.type, tile.rows)
    with k.loop(tile.rows) as row:
        starts[row] = (job.stored + minimum(panel * tile.rows + row, job.rows - 1) * job.row_bytes).address
    packed, columns = job.packed + panel * job.panel_bytes, job.columns
    if isinstance(tile, FloatTile):
        element = u16 if tile.format.block_bytes == 2 else u32
        with k.loop(0, columns, GROUP) as first, k.loop(tile.rows) as row:
            stored = Pointer.at(starts[row], element)
            with k.loop(first, minimum(first + GROUP, columns)) as column:
                packed.cast(element)[column * tile.rows + row] = stored[column]
    elif isinstance(tile, GroupedTile):
        repack_grouped(k, tile, Grouping(job.grouping), columns, starts, packed)
    else:
        with k.loop(columns // tile.columns) as block:
            repack_block(k, tile, starts, block * tile.format.block_bytes, packed + block * tile.size)
