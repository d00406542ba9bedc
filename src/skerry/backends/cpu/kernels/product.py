"""The one matrix product, for every format: a panel of weights times up to MAX_TOKENS encoded tokens.

A few tokens are multiplied straight from the packed codes, at the speed of memory. For more, a span of the panel is
unpacked once into the nearest cache and shared. Sums within a block are exact integers and blocks are added in
order, so both routes, at every tile size, give the same bits.
"""

from collections.abc import Callable, Iterator
from typing import Protocol

from skerry.backends.cpu.kernels.activations import LARGEST_CODE, Bytes, encoding_for, multiplies_signed
from skerry.backends.cpu.kernels.tiles import GROUP, ROW_VECTORS, FloatTile, IntegerTile, TileRows, tile_of
from skerry.backends.cpu.vector import Kernel, Pointer, Value, Variable, f32, fma, i8, i16, i32, i64, minimum, u8, where
from skerry.formats import Format

MAX_TOKENS = 192
_SPAN = 256  # columns unpacked at a time
_DIRECT_TOKENS = 3  # up to this many, unpacking into memory does not pay
_PREFETCH_BYTES = 4096
_CACHE_LINE = 64

Cell = tuple[int, int]  # token, row vector
Prefetch = Callable[[Value | int], None]  # called once for each group of columns, with its index in the tile


class _Multiplier(Protocol):
    def unpack(self, packed: Pointer, slot: Value | int, codes: bool) -> None:
        """Make a tile ready in a slot of scratch memory: its scales, and its codes if asked."""

    def accumulate(
        self,
        packed: Pointer,
        slot: Value | int,
        codes: bool,
        inputs: list[Pointer],
        totals: dict[Cell, Variable],
        prefetch: Prefetch,
    ) -> None:
        """Add one tile's products to the totals."""


def product(k: Kernel, format: Format) -> None:
    """totals[token, row] = the panel's row · the encoded token at inputs[token]"""
    panel, tiles, inputs, tokens, totals = k.pointer(), k.integer(), k.pointer(i64), k.integer(), k.pointer(f32)
    tile, encoding, lanes = tile_of(format, k.isa), encoding_for(format, k.isa), k.isa.lanes
    span = _SPAN // tile.columns
    multiplier: _Multiplier = _Floats(k, tile) if isinstance(tile, FloatTile) else _Integers(k, tile, span)
    group_bytes = tile.size * GROUP // tile.columns

    def run(first: Value | int, stop: Value, token: Value | int, count: int, ahead: Variable | None) -> None:
        """Tiles `first` to `stop` for `count` tokens; from unpacked codes if `ahead` tracks the next span."""
        places = {(t, r): totals + (token + t) * tile.rows + r * lanes for t, r in _cells(count)}
        sums = {cell: k.variable(f32[lanes]) for cell in places}
        if isinstance(first, Value):
            for cell, place in places.items():
                sums[cell].value = where(first > 0, place.load(lanes), 0.0)
        starts = [Pointer.at(inputs[token + t], u8) for t in range(count)]
        with k.loop(first, stop) as index:
            packed = panel + index * tile.size

            def prefetch(group: Value | int) -> None:
                if ahead is None:
                    for line in range(0, group_bytes, _CACHE_LINE):
                        (packed + group * group_bytes + (_PREFETCH_BYTES + line)).prefetch()
                else:  # spread over the token tiles, so that the next span arrives while this one is multiplied
                    for line in range(0, pace, _CACHE_LINE):
                        (panel + ahead.value + line).prefetch(locality=2)
                    ahead.value = minimum(ahead.value + pace, (stop + 2 * span) * tile.size)

            if ahead is None:
                multiplier.unpack(packed, 0, codes=False)
            slot = 0 if ahead is None else index - first
            blocks = [start + index * encoding.size for start in starts]
            multiplier.accumulate(packed, slot, ahead is not None, blocks, sums, prefetch)
        for cell, place in places.items():
            place.store(sums[cell].value)

    for count in k.cases(tokens, range(1, _DIRECT_TOKENS + 1)):
        run(0, tiles, 0, count, None)
        k.give()

    widest = _tile_tokens(k)
    pace = -(-group_bytes // (2 * _CACHE_LINE)) * _CACHE_LINE
    ahead = k.variable(i64, span * tile.size)
    with k.loop(0, tiles, span) as first:
        stop = minimum(first + span, tiles)
        with k.loop(first, stop) as index:
            multiplier.unpack(panel + index * tile.size, index - first, codes=True)
        with k.loop(0, tokens, widest) as token:
            for count in k.cases(minimum(tokens - token, widest), range(widest, 0, -1)):
                run(first, stop, token, count, ahead)


def _tile_tokens(k: Kernel) -> int:
    """As many as leave every running sum in a register, with some to spare for operands."""
    return 6 if k.isa.registers >= 32 else 4


def _cells(tokens: int) -> list[Cell]:
    return [(t, r) for t in range(tokens) for r in range(ROW_VECTORS)]


class _Floats:
    def __init__(self, k: Kernel, tile: FloatTile) -> None:
        self._k, self._tile = k, tile

    def unpack(self, packed: Pointer, slot: Value | int, codes: bool) -> None:
        """Floats are read where they lie."""

    def accumulate(
        self,
        packed: Pointer,
        slot: Value | int,
        codes: bool,
        inputs: list[Pointer],
        totals: dict[Cell, Variable],
        prefetch: Prefetch,
    ) -> None:
        k, lanes, unrolled = self._k, self._k.isa.lanes, 4
        prefetch(0)
        sums = {cell: k.variable(f32[lanes]) for cell in totals}  # a fresh chain, so that tiles overlap in the core
        with k.loop(0, GROUP, unrolled) as first:
            for column in (first + offset for offset in range(unrolled)):
                weights = [self._tile.read(packed, column, r * lanes, lanes) for r in range(ROW_VECTORS)]
                for t, block in enumerate(inputs):
                    x = block.cast(f32)[column].splat(lanes)
                    for r, weight in enumerate(weights):
                        sums[t, r].value = fma(weight, x, sums[t, r].value)
        for cell, total in totals.items():
            total.value += sums[cell].value


class _Integers:
    def __init__(self, k: Kernel, tile: IntegerTile, slots: int) -> None:
        self._k, self._tile, self._format = k, tile, tile.format
        encoding = encoding_for(tile.format, k.isa)
        assert isinstance(encoding, Bytes)
        self._encoding = encoding
        self._signed = multiplies_signed(tile.format, k.isa)
        self._pairs = k.isa.byte_products == "pairs"
        self._lane = i32[k.isa.lanes]
        # A slot is a run of registers for each row vector: codes, scales, pairs of minima, then d and dmin.
        self._scales = tile.columns // 4
        self._mins = self._scales + (tile.sub_blocks if tile.format.scales else 0)
        self._halves = self._mins + (tile.sub_blocks // 2 if tile.format.mins else 0)
        self._slot_registers = (self._halves + len(tile.half_offsets)) * ROW_VECTORS
        self._scratch = k.scratch(self._lane, slots * self._slot_registers)

    def _register(self, slot: Value | int, index: Value | int, r: int) -> Pointer:
        return self._scratch + slot * self._slot_registers + index * ROW_VECTORS + r

    def _rows(self, packed: Pointer) -> list[TileRows]:
        return [TileRows(self._tile, packed, r * self._lane.lanes, self._lane.lanes) for r in range(ROW_VECTORS)]

    def _operand(self, rows: TileRows, group: Value | int, quad: int) -> Value:
        """Four columns as the bytes that the instruction set multiplies."""
        codes = rows.codes(group, quad)
        if self._format.codebook:
            table = tuple(level + self._encoding.zero for level in self._format.codebook)
            return self._k.isa.look_up(table, codes).view(i32)
        return (codes.view(i8) ^ 0x80 if self._signed else codes).view(i32)

    def _groups(self) -> Iterator[Value | int]:
        if self._tile.columns == GROUP:
            yield 0
        else:
            with self._k.loop(self._tile.columns // GROUP) as group:
                yield group

    def unpack(self, packed: Pointer, slot: Value | int, codes: bool) -> None:
        for r, rows in enumerate(self._rows(packed)):
            for sub_block in range(self._mins - self._scales):
                scale = rows.scale(sub_block)
                self._register(slot, self._scales + sub_block, r).store(
                    scale << 16 | scale & 0xFFFF if self._pairs else scale
                )
            for pair in range(self._halves - self._mins):
                self._register(slot, self._mins + pair, r).store(rows.min_pair(pair))
            for index in range(len(self._tile.half_offsets)):
                self._register(slot, self._halves + index, r).store(rows.half(index).view(i32))
        for group in self._groups() if codes else ():
            for r, rows in enumerate(self._rows(packed)):
                operands = [self._operand(rows, group, quad) for quad in range(GROUP // 4)]
                for quad, operand in enumerate(operands):
                    self._register(slot, group * (GROUP // 4) + quad, r).store(operand)

    def accumulate(
        self,
        packed: Pointer,
        slot: Value | int,
        codes: bool,
        inputs: list[Pointer],
        totals: dict[Cell, Variable],
        prefetch: Prefetch,
    ) -> None:
        sums = {cell: self._k.variable(self._lane) for cell in totals}
        for group in self._groups():
            prefetch(group)
            self._add_group(None if codes else self._rows(packed), slot, group, inputs, sums)
        for (t, r), total in totals.items():
            value = sums[t, r].value.to(f32) * self._register(slot, self._halves, r).load().view(f32)
            if self._encoding.sums:
                dmin = self._register(slot, self._halves + 1, r).load().view(f32)
                value = fma(self._minima_term(slot, r, inputs[t] + self._encoding.block), dmin, value)
            total.value = fma(value, (inputs[t] + self._encoding.scale_offset).cast(f32).load(), total.value)

    def _add_group(
        self,
        packed: list[TileRows] | None,
        slot: Value | int,
        group: Value | int,
        inputs: list[Pointer],
        sums: dict[Cell, Variable],
    ) -> None:
        isa, sub_block_quads = self._k.isa, self._format.sub_block // 4
        # An int16 lane takes only so many pairs of products. It may wrap on the way, if the zero point brings it back.
        largest = max(map(abs, self._format.levels))
        run = min(sub_block_quads, 32767 // (2 * largest * LARGEST_CODE)) if self._pairs else sub_block_quads
        for first in range(0, GROUP // 4, run):
            sub_block = group * (GROUP // self._format.sub_block) + first // sub_block_quads
            starts = [self._start(block, sub_block, first % sub_block_quads == 0) for block in inputs]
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

    def _start(self, block: Pointer, sub_block: Value | int, opens_sub_block: bool) -> Value:
        start = self._k.constant(self._lane, 0)
        if self._encoding.zero and opens_sub_block:
            start = (block + self._encoding.block).cast(i32)[sub_block].splat(start.lanes)
        return start.view(i16) if self._pairs else start

    def _scale(self, slot: Value | int, sub_block: Value | int, r: int) -> Value:
        if self._format.scales:
            return self._register(slot, self._scales + sub_block, r).load()
        return self._k.constant(self._lane, 0x00010001 if self._pairs else 1)

    def _minima_term(self, slot: Value | int, r: int, input_sums: Pointer) -> Value:
        if not self._format.mins:
            return input_sums.cast(f32).load()
        term = self._k.constant(self._lane, 0)
        for pair in range(self._halves - self._mins):
            minima = self._register(slot, self._mins + pair, r).load()
            term = self._k.isa.dot_words(term, minima, input_sums.cast(i32)[pair].splat(term.lanes))
        return term.to(f32)
