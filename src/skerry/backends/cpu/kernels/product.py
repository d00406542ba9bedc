"""The one matrix product, for every format: a panel of weights times up to MAX_TOKENS encoded tokens.

A few tokens are multiplied straight from the packed codes, at the speed of memory. For more, a span of the panel is
unpacked once into the nearest cache and shared. Sums within a block are exact integers and blocks are added in
order, so both routes, at every tile size, give the same bits.
"""

from collections.abc import Callable
from functools import partial

from skerry.backends.cpu.kernels.activations import encoding_for
from skerry.backends.cpu.kernels.multipliers import TileWork, multiplier_for
from skerry.backends.cpu.kernels.tiles import ROW_VECTORS, Layout, round_up, tile_of
from skerry.backends.cpu.vector import Kernel, Pointer, Value, f32, i64, minimum, u8, where

MAX_TOKENS = 192
_SPAN = 256  # columns unpacked at a time
_PREFETCH_BYTES = 8192  # what one core must have in flight to read at full speed
_CACHE_LINE = 64


def product(k: Kernel, layout: Layout) -> None:
    """totals[token, row] = the panel's row · the encoded token at inputs[token]"""
    panel, tiles, inputs, tokens, totals = k.pointer(), k.integer(), k.pointer(i64), k.integer(), k.pointer(f32)
    next_panel = k.pointer()  # where this thread is likely to read next
    tile, encoding, lanes = tile_of(layout, k.isa), encoding_for(layout, k.isa), k.isa.lanes
    span, group_bytes = _SPAN // tile.columns, -(-tile.size // tile.steps)
    multiplier = multiplier_for(k, tile, span)
    widest = 6 if k.isa.registers >= 32 else 4  # tokens whose running sums fit in registers beside the operands

    def prefetch(offset: Value, size: int) -> None:
        beyond = offset + _PREFETCH_BYTES - tiles * tile.size
        start = Pointer.at(where(beyond < 0, (panel + tiles * tile.size).address, next_panel.address) + beyond, u8)
        for line in range(0, size, _CACHE_LINE):
            (start + line).prefetch()  # a non-temporal hint measured 20% slower on a Xeon

    def multiply(
        first: Value | int,
        stop: Value,
        token: Value | int,
        count: int,
        work: Callable[[Value, list[Pointer]], TileWork],
    ) -> None:
        places = {
            (t, r): totals + (token + t) * tile.rows + r * lanes for t in range(count) for r in range(ROW_VECTORS)
        }
        sums = {cell: k.variable(f32[lanes]) for cell in places}
        if isinstance(first, Value):
            with k.when(first > 0):
                for cell, place in places.items():
                    sums[cell].value = place.load(lanes)
        starts = [Pointer.at(inputs[token + t], u8) for t in range(count)]
        with k.loop(first, stop) as index:
            multiplier.accumulate(work(index, [start + index * encoding.size for start in starts]), sums)
        for cell, place in places.items():
            place.store(sums[cell].value)

    def direct(index: Value, blocks: list[Pointer]) -> TileWork:
        offset = index * tile.size
        multiplier.unpack(panel + offset, 0, codes=False)
        return TileWork(
            panel + offset, 0, False, blocks, lambda group: prefetch(offset + group * group_bytes, group_bytes)
        )

    for count in k.cases(tokens, range(1, widest + 1)):
        multiply(0, tiles, 0, count, direct)
        k.give()

    # A span is passed over at least three times: to unpack it, and for two tiles of tokens. Each fetches a third.
    fetched, pace = k.variable(i64), round_up(-(-group_bytes // 3), _CACHE_LINE)

    def keep_pace(stop: Value, group: Value | int) -> None:
        with k.when(fetched.value < stop * tile.size):
            prefetch(fetched.value, pace)
            fetched.value += pace

    def shared(first: Value, stop: Value, index: Value, blocks: list[Pointer]) -> TileWork:
        return TileWork(panel + index * tile.size, index - first, True, blocks, partial(keep_pace, stop))

    with k.loop(0, tiles, span) as first:
        stop = minimum(first + span, tiles)
        with k.loop(first, stop) as index:
            with k.loop(tile.steps) as group:
                keep_pace(stop, group)
            multiplier.unpack(panel + index * tile.size, index - first, codes=True)
        token = k.variable(i64)
        with k.repeat():
            left = tokens - token.value
            k.leave_if(left.equals(0))
            # The last two tiles share their tokens evenly, since a narrow one has too few sums to hide latency.
            taken = where(left >= 2 * widest, widest, where(left > widest, (left + 1) >> 1, left))
            for count in k.cases(taken, range(widest, (widest + 1) // 2 - 1, -1)):
                multiply(first, stop, token.value, count, partial(shared, first, stop))
            token.value += taken
