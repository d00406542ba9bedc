"""The one matrix product, for every format: a panel of weights times up to MAX_TOKENS encoded tokens.

A few tokens are multiplied straight from the packed codes, at the speed of memory. For more, a span of the panel is
unpacked once into the nearest cache and shared. Sums within a block are exact integers and blocks are added in
order, so both routes, at every tile size, give the same bits.
"""

from skerry.backends.cpu.kernels.activations import encoding_for
from skerry.backends.cpu.kernels.multipliers import TileWork, multiplier_for
from skerry.backends.cpu.kernels.spans import Operands, Spans
from skerry.backends.cpu.kernels.tiles import ROW_VECTORS, SPAN, Layout, tile_of
from skerry.backends.cpu.vector import LINE_BYTES, Kernel, Pointer, Value, f32, i64, u8, where

MAX_TOKENS = 192
_PREFETCH_BYTES = 8192  # what one core must have in flight to read at full speed


def product(k: Kernel, layout: Layout) -> None:
    """outputs[token][row] = the panel's row · the encoded token at inputs[token]"""
    panel, tiles, inputs, tokens, outputs = k.pointer(), k.integer(), k.pointer(i64), k.integer(), k.pointer(i64)
    next_panel = k.pointer()  # where this thread is likely to read next
    tile, encoding, lanes = tile_of(layout, k.isa), encoding_for(layout, k.isa), k.isa.lanes
    span, group_bytes = SPAN // tile.columns, -(-tile.size // tile.steps)
    multiplier = multiplier_for(k, tile, span)
    widest = 6 if k.isa.registers >= 32 else 4  # tokens whose running sums fit in registers beside the operands

    def prefetch(offset: Value, size: int) -> None:
        beyond = offset + _PREFETCH_BYTES - tiles * tile.size
        start = Pointer.at(where(beyond < 0, (panel + tiles * tile.size).address, next_panel.address) + beyond, u8)
        for line in range(0, size, LINE_BYTES):
            (start + line).prefetch()  # a non-temporal hint measured 20% slower on a Xeon

    def direct(index: Value, blocks: list[Pointer]) -> TileWork:
        offset = index * tile.size
        multiplier.unpack(panel + offset, 0, codes=False)
        return TileWork(
            panel + offset, 0, False, blocks, lambda group: prefetch(offset + group * group_bytes, group_bytes)
        )

    for count in k.cases(tokens, range(1, widest + 1)):
        sums = {(t, r): k.variable(f32[lanes]) for t in range(count) for r in range(ROW_VECTORS)}
        starts = [Pointer.at(inputs[t], u8) for t in range(count)]
        with k.loop(tiles) as index:
            multiplier.accumulate(direct(index, [start + index * encoding.size for start in starts]), sums)
        for (t, r), total in sums.items():
            (Pointer.at(outputs[t], f32) + r * lanes).store(total.value)
        k.give()

    Spans(
        k, Operands(panel, tiles, inputs, tokens, outputs), tile, encoding.size, multiplier, prefetch, widest
    ).multiply()
