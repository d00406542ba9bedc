"""Grouped integers times int8 activations. Zero points come off the exact sums, by way of the sums of the codes."""

import itertools
from collections.abc import Callable

from skerry.backends.cpu.kernels.activations import Bytes, Repeated, encoding_for
from skerry.backends.cpu.kernels.multipliers.work import Cell, Multiplier, Slots, TileWork
from skerry.backends.cpu.kernels.tiles import EVERY_BYTE, ROW_VECTORS, GroupedTile
from skerry.backends.cpu.vector import Kernel, Pointer, Value, Variable, f32, fma, i16, i32


class GroupedMultiplier(Multiplier):
    def __init__(self, k: Kernel, tile: GroupedTile, slots: int) -> None:
        self._k, self._tile, self._strip, isa = k, tile, tile.strip, k.isa
        self._encoding = encoding_for(tile.strip, isa)
        self._lane, self._quads = i32[isa.lanes], tile.strip.step_columns // 4
        self._pairs = isa.byte_products == "pairs"
        # Two products of whole bytes can overflow 16 bits, so there each nibble is multiplied by itself.
        narrow = self._pairs or (isa.byte_dot is None and tile.strip.inputs != "blocks")
        self._digits = 2 if self._strip.bits == 8 and narrow else 1
        self._offset = 128 if self._strip.bits == 8 and not narrow and isa.byte_products == "signed" else 0
        # A slot has the operands, then the scale, the negated zero point, and the negated sum of the levels.
        self._factors = self._digits * tile.columns // 4
        self._register = Slots(k, slots, self._factors + 3)

    def _operand(self, packed: Pointer, step: Value, digit: int, quad: int, r: int) -> Value:
        codes = self._tile.codes(packed, step, quad, r * self._lane.lanes, self._lane.lanes)
        if self._digits == 2:
            codes = codes >> 4 * digit & 0x0F * EVERY_BYTE
        return (codes ^ self._offset * EVERY_BYTE).view(i32)

    def _kept(self, slot: Value | int, step: Value, digit: int, quad: int, r: int) -> Pointer:
        return self._register(slot, (step * self._digits + digit) * self._quads + quad, r)

    def _factor(self, slot: Value | int, index: int, r: int) -> Value:
        return self._register(slot, self._factors + index, r).load().view(f32)

    def unpack(self, packed: Pointer, slot: Value | int, codes: bool) -> None:
        k, lanes = self._k, self._lane.lanes
        for r in range(ROW_VECTORS):
            factors = [
                self._tile.scale(packed, r * lanes, lanes),
                self._offset - self._tile.zero(packed, r * lanes, lanes),
            ]
            if self._strip.inputs == "shifted":
                factors.append(-fma(factors[1], self._tile.columns, self._operand_sum(packed, r).to(f32)))
            for index, factor in enumerate(factors):
                self._register(slot, self._factors + index, r).store(factor.view(i32))
        if codes:
            with k.loop(self._tile.steps) as step:
                places = list(itertools.product(range(self._digits), range(self._quads), range(ROW_VECTORS)))
                for place, operand in [(place, self._operand(packed, step, *place)) for place in places]:
                    self._kept(slot, step, *place).store(operand)

    def _operand_sum(self, packed: Pointer, r: int) -> Value:
        total, ones = self._k.variable(self._lane), self._k.constant(self._lane, EVERY_BYTE)
        with self._k.loop(self._tile.steps) as step:
            total.value = self._add_products(
                {(0, r): total.value}, lambda *place: self._operand(packed, step, *place), lambda t, quad: ones
            )[0, r]
        return total.value

    def _add_products(
        self, sums: dict[Cell, Value], operand: Callable[[int, int, int], Value], x: Callable[[int, int], Value]
    ) -> dict[Cell, Value]:
        """`sums` plus one step's products."""
        isa, zero = self._k.isa, self._k.constant(self._lane, 0)
        for digit in range(self._digits):
            fresh = self._pairs or digit > 0
            partial = dict.fromkeys(sums, zero.view(i16) if self._pairs else zero) if fresh else dict(sums)
            for quad in range(self._quads):
                weights = {r: operand(digit, quad, r) for r in sorted({r for _, r in sums})}
                for t in sorted({t for t, _ in sums}):
                    codes = x(t, quad)
                    for r, weight in weights.items():
                        partial[t, r] = isa.dot_bytes(partial[t, r], weight, codes)
            if self._pairs:
                worth = self._k.constant(self._lane, 0x00010001 << 4 * digit)
                sums = {cell: isa.dot_words(total, partial[cell], worth) for cell, total in sums.items()}
            else:
                sums = {cell: total + (partial[cell] << 4) for cell, total in sums.items()} if fresh else partial
        return sums

    def _step(self, work: TileWork, step: Value, offset: Value, sums: dict[Cell, Value]) -> dict[Cell, Value]:
        def operand(*place: int) -> Value:
            return (
                self._kept(work.slot, step, *place).load()
                if work.unpacked
                else self._operand(work.packed, step, *place)
            )

        work.prefetch(step)
        blocks = [(block + offset).cast(i32) for block in work.inputs]
        return self._add_products(sums, operand, lambda t, quad: blocks[t][quad].splat(self._lane.lanes))

    def accumulate(self, work: TileWork, totals: dict[Cell, Variable]) -> None:
        if isinstance(self._encoding, Repeated):
            self._accumulate_blocks(work, self._encoding.each, totals)
        else:
            self._accumulate_token(work, totals)

    def _accumulate_blocks(self, work: TileWork, block: Bytes, totals: dict[Cell, Variable]) -> None:
        k, slot = self._k, work.slot
        scaled = {cell: k.variable(f32[self._lane.lanes]) for cell in totals}
        with k.loop(self._tile.steps) as step:
            sums = self._step(work, step, step * block.size, dict.fromkeys(totals, k.constant(self._lane, 0)))
            for (t, r), total in scaled.items():
                terms = (work.inputs[t] + step * block.size + block.block).cast(f32)
                value = fma(self._factor(slot, 1, r), terms[0], sums[t, r].to(f32))
                total.value = fma(value, terms[1], total.value)
        for (t, r), total in totals.items():
            total.value = fma(scaled[t, r].value, self._factor(slot, 0, r), total.value)

    def _accumulate_token(self, work: TileWork, totals: dict[Cell, Variable]) -> None:
        k, slot = self._k, work.slot
        sums = {cell: k.variable(self._lane) for cell in totals}
        with k.loop(self._tile.steps) as step:
            before = {cell: total.value for cell, total in sums.items()}
            for cell, value in self._step(work, step, step * self._strip.step_columns, before).items():
                sums[cell].value = value
        for (t, r), total in totals.items():
            terms = (work.inputs[t] + self._tile.columns).cast(f32)
            value = fma(self._factor(slot, 1, r), terms[0], sums[t, r].value.to(f32))
            if self._strip.inputs == "shifted":
                value = fma(self._factor(slot, 2, r), terms[2], value)
            total.value = fma(value, self._factor(slot, 0, r) * terms[1], total.value)
