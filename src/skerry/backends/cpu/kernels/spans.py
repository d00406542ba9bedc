"""The product's route for many tokens: a span of the panel is unpacked once into the nearest cache, and shared."""

from collections.abc import Callable
from dataclasses import dataclass

from skerry.backends.cpu.kernels.multipliers import Cell, Multiplier, TileWork
from skerry.backends.cpu.kernels.tiles import ROW_VECTORS, SPAN, Tile, round_up
from skerry.backends.cpu.vector import LINE_BYTES, Kernel, Pointer, Value, Variable, f32, i64, minimum, u8, where

_FEWEST_PASSES = 2  # over a span, one for each tile of tokens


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
    """Takes more than `widest` tokens, in tiles of up to that many.

    `prefetch(offset, size)` fetches what lies some way beyond that offset in the panel.
    """

    def __init__(
        self,
        k: Kernel,
        operands: Operands,
        tile: Tile,
        block_bytes: int,
        multiplier: Multiplier,
        prefetch: Callable[[Value, int], None],
        widest: int,
    ) -> None:
        self._k, self._operands, self._tile, self._block_bytes = k, operands, tile, block_bytes
        self._multiplier, self._prefetch = multiplier, prefetch
        self._span, self._fetched, self._pace = SPAN // tile.columns, k.variable(i64), k.variable(i64)
        self._widest, self._narrowest = widest, (widest + 1) // 2
        self._leading = widest + 1 - self._narrowest  # tokens in the tile that unpacks; a whole tile must follow
        self._zeros = k.table(u8, [0] * 4 * tile.rows).cast(f32)

    def multiply(self) -> None:
        k, operands, tile = self._k, self._operands, self._tile
        passes = 1 + (operands.tokens + (self._widest - 1 - self._leading)) // self._widest
        self._pace.value = k.constant(i64, tile.size // tile.steps) // passes
        with k.loop(0, operands.tiles, self._span) as first:
            stop, token = minimum(first + self._span, operands.tiles), k.variable(i64)
            self._fetched.value = first * tile.size
            with k.repeat():
                k.leave_if(token.value.equals(operands.tokens))
                token.value += self._next_tokens(first, stop, token.value)

    def _keep_pace(self, group: Value | int) -> None:
        """Every pass fetches an equal share of a later span, so that memory is read evenly and nothing branches."""
        most = self._tile.size // self._tile.steps // _FEWEST_PASSES
        self._prefetch(self._fetched.value, round_up(most, LINE_BYTES))
        self._fetched.value += self._pace.value

    def _next_tokens(self, first: Value, stop: Value, token: Value) -> Value:
        """Multiplies a tile of tokens, and gives their number."""
        k, tokens, widest = self._k, self._operands.tokens, self._widest
        left, counts, unpacks = tokens - token, list(range(self._narrowest, widest + 1)), token.equals(0)
        # The last two tiles share their tokens evenly, since a narrow one has too few sums to hide latency.
        taken = where(left >= 2 * widest, widest, where(left > widest, (left + 1) >> 1, left))
        pairable = self._multiplier.pairable(
            [self._block(minimum(token + t, tokens - 1), first) for t in range(widest)]
        )
        if pairable is not None:  # the tile that unpacks takes any inputs, and so does a token alone
            unpacks |= ~pairable & (left >= self._leading)
            taken, counts = where(pairable & (left >= self._narrowest), taken, 1), [1, *counts]
        with k.when(unpacks):
            self._multiply_tokens(first, stop, token, self._leading, unpacking=True)
        for count in k.cases(where(unpacks, 0, taken), counts):
            self._multiply_tokens(first, stop, token, count, unpacking=False)
        return where(unpacks, self._leading, taken)

    def _block(self, token: Value, index: Value) -> Pointer:
        return Pointer.at(self._operands.inputs[token], u8) + index * self._block_bytes

    def _multiply_tokens(self, first: Value, stop: Value, token: Value, count: int, unpacking: bool) -> None:
        k, operands, lanes = self._k, self._operands, self._k.isa.lanes
        totals: dict[Cell, Variable] = {}
        for t in range(count):
            output = operands.outputs[token + t]
            earlier, place = Pointer.at(where(first > 0, output, self._zeros.address), f32), Pointer.at(output, f32)
            for line in range(0, self._tile.rows, LINE_BYTES // 4):
                (place + line).prefetch(write=True)
            totals |= {(t, r): _Total(earlier + r * lanes, place + r * lanes) for r in range(ROW_VECTORS)}

        def accumulate(index: Value, sums: dict[Cell, Variable]) -> None:
            packed, paired = operands.panel + index * self._tile.size, count > 1 and not unpacking
            blocks = [self._block(token + t, index) for t in range(count)]
            work = TileWork(packed, index - first, True, blocks, self._keep_pace, paired)
            (self._multiplier.unpack_and_accumulate if unpacking else self._multiplier.accumulate)(work, sums)

        if self._span == 1:
            accumulate(first, totals)
            return
        sums = {cell: Variable(total.value) for cell, total in totals.items()}
        with k.loop(first, stop) as index:
            accumulate(index, sums)
        for cell, total in totals.items():
            total.value = sums[cell].value
