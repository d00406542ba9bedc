"""GGUF's integer blocks and grids times int8 activations."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

from skerry.backends.cpu.kernels.activations import (
    LARGEST_CODE,
    PAIR_BIAS,
    Bytes,
    encoding_for,
    multiplies_signed,
    quads_in_a_run,
    summed_columns,
)
from skerry.backends.cpu.kernels.multipliers.work import Cell, Multiplier, Slots, TileWork
from skerry.backends.cpu.kernels.tiles import GROUP, ROW_VECTORS, GridRows, GridTile, IntegerTile, Patterns, TileRows
from skerry.backends.cpu.vector import Kernel, Pointer, Value, Variable, f32, fma, i8, i16, i32, maximum


class IntegerMultiplier(Multiplier):
    def __init__(self, k: Kernel, tile: IntegerTile | GridTile, slots: int) -> None:
        self._k, self._tile, self._format = k, tile, tile.format
        encoding = encoding_for(tile.format, k.isa)
        assert isinstance(encoding, Bytes)
        self._encoding = encoding
        self._signed = multiplies_signed(tile.levels, k.isa)
        self._pairs = k.isa.byte_products == "pairs"
        self._lane = i32[k.isa.lanes]
        # A slot is a run of registers for each row vector: codes, scales, pairs of minima, d and dmin, pairs of scales.
        self._scales = tile.columns // 4
        self._mins = self._scales + (tile.sub_blocks if tile.format.scales else 0)
        self._halves = self._mins + tile.min_pairs
        self._scale_pairs = self._halves + tile.halves
        self._register = Slots(k, slots, self._scale_pairs + (tile.sub_blocks // 2 if encoding.paired else 0))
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
        """Codes are left to `unpack_and_accumulate`."""
        for r, rows in enumerate(self._rows(packed)):
            if isinstance(rows, GridRows):
                rows.start()
            sub_blocks = range(self._mins - self._scales)
            registers = [rows.scale_pair(each, each) if self._pairs else rows.scale(each) for each in sub_blocks]
            if isinstance(rows, TileRows):
                registers += [rows.min_pair(pair) for pair in range(self._tile.min_pairs)]
            registers += [rows.half(index).view(i32) for index in range(self._tile.halves)]
            if codes and self._encoding.paired:
                registers += [rows.scale_pair(high + 1, high) for high in sub_blocks[::2]]
            for index, register in enumerate(registers):
                self._register(slot, self._scales + index, r).store(register)

    def unpack_and_accumulate(self, work: TileWork, totals: dict[Cell, Variable]) -> None:
        """Codes are stored on their way to the multiplier, whose time then hides the stores."""
        self.unpack(work.packed, work.slot, codes=True)
        self.accumulate(replace(work, unpacked=False), totals, keep=True)

    def accumulate(self, work: TileWork, totals: dict[Cell, Variable], keep: bool = False) -> None:
        slot, inputs = work.slot, work.inputs
        sums = {cell: self._k.variable(self._lane) for cell in totals}
        if work.paired and self._encoding.paired:
            with self._k.loop(self._tile.sub_blocks // 2) as pair:
                self._add_pair(work, pair, sums)
        else:
            for group in self._groups():
                work.prefetch(group)
                self._add_group(work, group, sums, keep)
        # Step by step for all the cells, since one cell's steps wait for each other.
        d = [self._register(slot, self._halves, r).load().view(f32) for r in range(ROW_VECTORS)]
        values = {(t, r): sums[t, r].value.to(f32) * d[r] for t, r in totals}
        if self._encoding.sums:
            terms = self._minima_terms(work)
            dmin = [self._register(slot, self._halves + 1, r).load().view(f32) for r in range(ROW_VECTORS)]
            values = {(t, r): fma(terms[t, r], dmin[r], value) for (t, r), value in values.items()}
        scales = [(block + self._encoding.scale_offset).cast(f32).load() for block in inputs]
        values = {(t, r): fma(value, scales[t], totals[t, r].value) for (t, r), value in values.items()}
        for cell, total in totals.items():
            total.value = values[cell]

    def pairable(self, blocks: list[Pointer]) -> Value | None:
        most = 32767 // max(map(abs, self._tile.levels))
        if not self._encoding.paired or LARGEST_CODE * self._format.sub_block <= most:
            return None
        reaches = [(block + self._encoding.reach_offset).cast(i32).load() for block in blocks]
        return functools.reduce(maximum, reaches) <= most

    def _add_pair(self, work: TileWork, pair: Value, sums: dict[Cell, Variable]) -> None:
        """Two sub-blocks' sums take the halves of one lane, so that one multiplication applies both scales.

        The low half borrows from the high one when it is negative, which a bias undoes. The sums stay exact.
        """
        k, isa, quads = self._k, self._k.isa, self._format.sub_block // 4
        partial = dict.fromkeys(sums, k.constant(self._lane, 0))
        work.prefetch(pair)
        for quad in range(2 * quads):
            index = pair * (2 * quads) + quad
            weights = [self._register(work.slot, index, r).load() for r in range(ROW_VECTORS)]
            for t, block in enumerate(work.inputs):
                x = block.cast(i32)[index].splat(isa.lanes)
                for r, weight in enumerate(weights):
                    so_far = partial[t, r] << 16 if quad == quads else partial[t, r]
                    partial[t, r] = isa.dot_bytes(so_far, weight, x)
        scales = [self._register(work.slot, self._scale_pairs + pair, r).load() for r in range(ROW_VECTORS)]
        for (t, r), total in sums.items():
            terms = (work.inputs[t] + self._encoding.pairs_offset).cast(i32)[pair] if self._encoding.zero else PAIR_BIAS
            total.value = isa.dot_words(total.value, (partial[t, r] + terms) ^ PAIR_BIAS, scales[r])

    def _add_group(self, work: TileWork, group: Value | int, sums: dict[Cell, Variable], keep: bool) -> None:
        slot, inputs, packed = work.slot, work.inputs, None if work.unpacked else self._rows(work.packed)
        isa, summed = self._k.isa, summed_columns(self._format)
        run = quads_in_a_run(self._tile.levels, summed, isa)
        for first in range(0, GROUP // 4, run):
            sub_block = group * (GROUP // summed) + 4 * first // summed
            starts = [self._start(block, group, 4 * first) for block in inputs]
            partial = {(t, r): starts[t] for t, r in sums}
            for quad in range(first, first + run):
                index = group * (GROUP // 4) + quad
                weights = [
                    self._operand(packed[r], group, quad) if packed else self._register(slot, index, r).load()
                    for r in range(ROW_VECTORS)
                ]
                for r, weight in enumerate(weights if keep else ()):
                    self._register(slot, index, r).store(weight)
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

    def _minima_terms(self, work: TileWork) -> dict[Cell, Value]:
        isa, input_sums = self._k.isa, [block + self._encoding.block for block in work.inputs]
        cells = list(itertools.product(range(len(input_sums)), range(ROW_VECTORS)))
        if not self._tile.min_pairs:
            return {(t, r): input_sums[t].cast(f32).load() for t, r in cells}
        terms = dict.fromkeys(cells, self._k.constant(self._lane, 0))
        for pair in range(self._tile.min_pairs):
            minima = [self._register(work.slot, self._mins + pair, r).load() for r in range(ROW_VECTORS)]
            for t, sums in enumerate(input_sums):
                both = sums.cast(i32)[pair].splat(isa.lanes)
                for r, factor in enumerate(minima):
                    terms[t, r] = isa.dot_words(terms[t, r], factor, both)
        return {cell: term.to(f32) for cell, term in terms.items()}
