"""GGUF's integer blocks and grids times int8 activations."""

from collections.abc import Iterator

from skerry.backends.cpu.kernels.activations import Bytes, encoding_for, multiplies_signed, quads_in_a_run
from skerry.backends.cpu.kernels.multipliers.work import Cell, Slots, TileWork
from skerry.backends.cpu.kernels.tiles import (
    GROUP,
    ROW_VECTORS,
    GridRows,
    GridTile,
    IntegerTile,
    Patterns,
    TileRows,
)
from skerry.backends.cpu.vector import Kernel, Pointer, Value, Variable, f32, fma, i8, i16, i32


class IntegerMultiplier:
    def __init__(self, k: Kernel, tile: IntegerTile | GridTile, slots: int) -> None:
        self._k, self._tile, self._format = k, tile, tile.format
        encoding = encoding_for(tile.format, k.isa)
        assert isinstance(encoding, Bytes)
        self._encoding = encoding
        self._signed = multiplies_signed(tile.levels, k.isa)
        self._pairs = k.isa.byte_products == "pairs"
        self._lane = i32[k.isa.lanes]
        # A slot is a run of registers for each row vector: codes, scales, pairs of minima, then d and dmin.
        self._scales = tile.columns // 4
        self._mins = self._scales + (tile.sub_blocks if tile.format.scales else 0)
        self._halves = self._mins + tile.min_pairs
        self._register = Slots(k, slots, self._halves + tile.halves)
        if isinstance(tile, GridTile):
            self._patterns = [Patterns(k, tile, k.isa.lanes) for _ in range(ROW_VECTORS)]  # of the latest tile

    def _rows(self, packed: Pointer) -> list[TileRows | GridRows]:
        tile, lanes = self._tile, self._lane.lanes
        if isinstance(tile, GridTile):
            return [GridRows(tile, packed, r * lanes, lanes, self._patterns[r]) for r in range(ROW_VECTORS)]
        return [TileRows(tile, packed, r * lanes, lanes) for r in range(ROW_VECTORS)]

    def _operand(self, rows: TileRows | GridRows, group: Value | int, quad: int) -> Value:
        """Four columns as the bytes that the instruction set multiplies."""
        codes = rows.codes(group, quad)
        if self._tile.codebook:
            table = tuple(level + self._encoding.zero for level in self._tile.codebook)
            return self._k.isa.look_up(table, codes).view(i32)
        return (codes.view(i8) ^ 0x80 if self._signed else codes).view(i32)

    def _groups(self) -> Iterator[Value | int]:
        if self._tile.columns == GROUP:
            yield 0
        else:
            with self._k.loop(self._tile.columns // GROUP) as group:
                yield group

    def unpack(self, packed: Pointer, slot: Value | int, codes: bool) -> None:
        """Make a tile ready in a slot of scratch memory: its scales, and its codes if asked."""
        for r, rows in enumerate(self._rows(packed)):
            if isinstance(rows, GridRows):
                rows.start()
            for sub_block in range(self._mins - self._scales):
                scale = rows.scale_pair(sub_block, sub_block) if self._pairs else rows.scale(sub_block)
                self._register(slot, self._scales + sub_block, r).store(scale)
            for pair in range(self._tile.min_pairs):
                assert isinstance(rows, TileRows)
                self._register(slot, self._mins + pair, r).store(rows.min_pair(pair))
            for index in range(self._tile.halves):
                self._register(slot, self._halves + index, r).store(rows.half(index).view(i32))
        for group in self._groups() if codes else ():
            for r, rows in enumerate(self._rows(packed)):
                operands = [self._operand(rows, group, quad) for quad in range(GROUP // 4)]
                for quad, operand in enumerate(operands):
                    self._register(slot, group * (GROUP // 4) + quad, r).store(operand)

    def accumulate(self, work: TileWork, totals: dict[Cell, Variable]) -> None:
        slot, inputs = work.slot, work.inputs
        sums = {cell: self._k.variable(self._lane) for cell in totals}
        for group in self._groups():
            work.prefetch(group)
            self._add_group(work, group, sums)
        for (t, r), total in totals.items():
            value = sums[t, r].value.to(f32) * self._register(slot, self._halves, r).load().view(f32)
            if self._encoding.sums:
                dmin = self._register(slot, self._halves + 1, r).load().view(f32)
                value = fma(self._minima_term(slot, r, inputs[t] + self._encoding.block), dmin, value)
            total.value = fma(value, (inputs[t] + self._encoding.scale_offset).cast(f32).load(), total.value)

    def _add_group(self, work: TileWork, group: Value | int, sums: dict[Cell, Variable]) -> None:
        slot, inputs, packed = work.slot, work.inputs, None if work.unpacked else self._rows(work.packed)
        isa, sub_block_quads = self._k.isa, self._format.sub_block // 4
        run = quads_in_a_run(self._tile.levels, self._format.sub_block, isa)
        for first in range(0, GROUP // 4, run):
            sub_block = group * (GROUP // self._format.sub_block) + first // sub_block_quads
            starts = [self._start(block, group, 4 * first) for block in inputs]
            partial = {(t, r): starts[t] for t, r in sums}
            for quad in range(first, first + run):
                index = group * (GROUP // 4) + quad
                weights = [
                    self._operand(packed[r], group, quad) if packed else self._register(slot, index, r).load()
                    for r in range(ROW_VECTORS)
                ]
                for t, block in enumerate(inputs):
                    x = block.cast(i32)[index].splat(isa.lanes)
                    for r, weight in enumerate(weights):
                        if self._signed and self._pairs:
                            partial[t, r] = isa.dot_bytes(partial[t, r], abs(weight.view(i8)), isa.with_sign(x, weight))
                        else:
                            partial[t, r] = isa.dot_bytes(partial[t, r], weight, x)
            scales = [self._scale(slot, sub_block, r) for r in range(ROW_VECTORS)]
            for (t, r), total in sums.items():
                if self._pairs:
                    total.value = isa.dot_words(total.value, partial[t, r], scales[r])
                else:
                    total.value += partial[t, r] * scales[r]

    def _start(self, block: Pointer, group: Value | int, column: int) -> Value:
        start, width = self._k.constant(self._lane, 0), self._encoding.sub_block
        if self._encoding.zero and column % width == 0:
            terms = (block + self._encoding.block).cast(i32)
            start = terms[group * (GROUP // width) + column // width].splat(start.lanes)
        return start.view(i16) if self._pairs else start

    def _scale(self, slot: Value | int, sub_block: Value | int, r: int) -> Value:
        if self._format.scales:
            return self._register(slot, self._scales + sub_block, r).load()
        return self._k.constant(self._lane, 0x00010001 if self._pairs else 1)

    def _minima_term(self, slot: Value | int, r: int, input_sums: Pointer) -> Value:
        if not self._tile.min_pairs:
            return input_sums.cast(f32).load()
        term = self._k.constant(self._lane, 0)
        for pair in range(self._tile.min_pairs):
            minima = self._register(slot, self._mins + pair, r).load()
            term = self._k.isa.dot_words(term, minima, input_sums.cast(i32)[pair].splat(term.lanes))
        return term.to(f32)
