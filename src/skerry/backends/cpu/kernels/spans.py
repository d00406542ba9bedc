"""The product's route for many tokens: a span of the panel is unpacked once into the nearest cache, and shared."""

from collections.abc import Callable
from dataclasses import dataclass

from skerry.backends.cpu.kernels.multipliers import Multiplier, TileWork
from skerry.backends.cpu.kernels.tiles import ROW_VECTORS, Tile, round_up
from skerry.backends.cpu.vector import Kernel, Pointer, Value, Variable, f32, i64, minimum, u8, where

SPAN = 256  # columns
_CACHE_LINE = 64
_FEWEST_PASSES = 3  # over a span: to unpack it, and for two tiles of tokens


@dataclass(frozen=True)
class Operands:
    panel: Pointer
    tiles: Value
    inputs: Pointer  # the address of each token's encoded blocks
    tokens: Value
    outputs: Pointer  # and of its totals


class _Total(Variable):
    """Stays in memory until the moment that it is added to, which leaves the registers to the integer sums."""

    def __init__(self, earlier: Pointer, place: Pointer) -> None:
        self._earlier, self._place = earlier, place

    @property
    def value(self) -> Value:
        return self._earlier.load(self._place.k.isa.lanes)

    @value.setter
    def value(self, value: Value | float) -> None:
        self._place.store(value)


class Spans:
    """`prefetch(offset, size)` fetches what lies some way beyond that offset in the panel."""

    def __init__(
        self,
        k: Kernel,
        operands: Operands,
        tile: Tile,
        block_bytes: int,
        multiplier: Multiplier,
        prefetch: Callable[[Value, int], None],
    ) -> None:
        self._k, self._operands, self._tile, self._block_bytes = k, operands, tile, block_bytes
        self._multiplier, self._prefetch = multiplier, prefetch
        self._span, self._fetched, self._pace = SPAN // tile.columns, k.variable(i64), k.variable(i64)
        self._zeros = k.table(u8, [0] * 4 * tile.rows).cast(f32)

    def multiply(self, widest: int) -> None:
        """In tiles of up to `widest` tokens, of which there must be more than that."""
        k, operands, tile = self._k, self._operands, self._tile
        passes = 1 + (operands.tokens + (widest - 1)) // widest
        self._pace.value = k.constant(i64, tile.size // tile.steps) // passes
        with k.loop(0, operands.tiles, self._span) as first:
            stop = minimum(first + self._span, operands.tiles)
            self._fetched.value = first * tile.size
            with k.loop(first, stop) as index:
                with k.loop(tile.steps) as group:
                    self._keep_pace(group)
                self._multiplier.unpack(operands.panel + index * tile.size, index - first, codes=True)
            token = k.variable(i64)
            with k.repeat():
                k.leave_if(token.value.equals(operands.tokens))
                token.value += self._next_tokens(first, stop, token.value, widest)

    def _keep_pace(self, group: Value | int) -> None:
        """Every pass fetches an equal share of a later span, so that memory is read evenly and nothing branches."""
        most = self._tile.size // self._tile.steps // _FEWEST_PASSES
        self._prefetch(self._fetched.value, round_up(most, _CACHE_LINE))
        self._fetched.value += self._pace.value

    def _next_tokens(self, first: Value, stop: Value, token: Value, widest: int) -> Value:
        """Multiplies a tile of tokens, and gives their number."""
        operands, counts = self._operands, list(range(widest, (widest + 1) // 2 - 1, -1))
        left = operands.tokens - token
        # The last two tiles share their tokens evenly, since a narrow one has too few sums to hide latency.
        taken = where(left >= 2 * widest, widest, where(left > widest, (left + 1) >> 1, left))
        blocks = [self._block(minimum(token + t, operands.tokens - 1), first) for t in range(widest)]
        if (pairable := self._multiplier.pairable(blocks)) is not None:
            taken, counts = where(pairable & (taken >= counts[-1]), taken, 1), [*counts, 1]
        for count in self._k.cases(taken, counts):
            self._multiply_tokens(first, stop, token, count)
        return taken

    def _block(self, token: Value, index: Value) -> Pointer:
        return Pointer.at(self._operands.inputs[token], u8) + index * self._block_bytes

    def _multiply_tokens(self, first: Value, stop: Value, token: Value, count: int) -> None:
        k, operands, lanes = self._k, self._operands, self._k.isa.lanes
        totals: dict[tuple[int, int], Variable] = {}
        for t in range(count):
            output = operands.outputs[token + t]
            earlier, place = Pointer.at(where(first > 0, output, self._zeros.address), f32), Pointer.at(output, f32)
            for line in range(0, self._tile.rows, _CACHE_LINE // 4):
                (place + line).prefetch(write=True)
            totals |= {(t, r): _Total(earlier + r * lanes, place + r * lanes) for r in range(ROW_VECTORS)}

        def work(index: Value) -> TileWork:
            packed, blocks = (
                operands.panel + index * self._tile.size,
                [self._block(token + t, index) for t in range(count)],
            )
            return TileWork(packed, index - first, True, blocks, self._keep_pace, paired=count > 1)

        if self._span == 1:
            self._multiplier.accumulate(work(first), totals)
            return
        sums = {cell: Variable(total.value) for cell, total in totals.items()}
        with k.loop(first, stop) as index:
            self._multiplier.accumulate(work(index), sums)
        for cell, total in totals.items():
            total.value = sums[cell].value
