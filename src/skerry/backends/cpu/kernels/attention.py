"""Causal attention over the paged cache, with an online softmax.

A row is one query head of one token. Every row that shares a cached head meets each page while it is in the nearest
cache. The context is cut into sections at fixed positions, and the sections' results are merged in order, whether one
thread works through them or many take one each. A row's result is therefore the same bits in any step.
"""

import math
from collections.abc import Callable

from skerry.backends.cpu.kernels.pages import Paged, Span, values_after
from skerry.backends.cpu.kernels.rows import vectors
from skerry.backends.cpu.kernels.scheduling import Workspace
from skerry.backends.cpu.kernels.tiles import round_up
from skerry.backends.cpu.vector import (
    Kernel,
    Pointer,
    Value,
    address,
    exp,
    f32,
    fma,
    from_half,
    i32,
    i64,
    integer,
    maximum,
    minimum,
    real,
    where,
)
from skerry.cache.layout import PAGE_TOKENS

SECTION_TOKENS = 4 * PAGE_TOKENS
_TILE_ROWS = 6
_LOWEST = -1e30  # stands for the maximum of no scores; unlike -inf it can be subtracted from itself


class Attend(Paged):
    queries = address()
    queries_stride = integer()
    output = address()
    output_stride = integer()
    score_scale = real()
    window = integer()
    sinks = address(f32)  # or null
    sections = address(i64)  # items for each head and span: 1, or one for each section of the longest context
    partials = address(f32)  # a softmax state for each item
    arrivals = address(i64)  # zero between stages


def state_floats(rows: int, head_size: int) -> int:
    """A row's state is its weighted sum of values, a vector of partial denominators, and its largest score."""
    return rows * (round_up(head_size, 16) + 32)


class _Softmax:
    def __init__(self, states: Pointer, row: Value | int, head_size: int) -> None:
        self.sums = states + row * state_floats(1, head_size)
        self.denominators = self.sums + round_up(head_size, 16)
        self.largest = self.denominators + 16


def attend(k: Kernel, group: int, head_size: int, span_tokens: int) -> None:
    """One item is one cached head for one span, over the whole context or one section of it."""
    stage, item, space = Attend(k.pointer()), k.integer(), Workspace(k)
    shares = stage.sections[0]
    index, share = item // shares, item % shares
    head, span = stage.head_and_span(index)
    rows, floats = span.count * group, state_floats(span_tokens * group, head_size)
    first_section = maximum(span.position + 1 - stage.window, 0) // SECTION_TOKENS
    sections = (span.position + span.count + (SECTION_TOKENS - 1)) // SECTION_TOKENS - first_section
    shared = (shares > 1) & (sections > 1)
    with k.when(share >= sections):
        k.give()

    def channels(buffer: Pointer, stride: Value, row: Value) -> Pointer:
        return (buffer + (span.first + row // group) * stride).cast(f32) + (head * group + row % group) * head_size

    queries = space.take(f32, span_tokens * group * head_size)
    with k.loop(rows) as row:
        source, scale = channels(stage.queries, stage.queries_stride, row), stage.score_scale
        for channel, lanes in vectors(k, head_size):
            (queries + row * head_size + channel).store((source + channel).load(lanes) * scale)

    merged, own = space.take(f32, floats), space.take(f32, floats)
    _clear(k, merged, rows, head_size)
    with k.when(stage.sinks.address.differs(0)), k.loop(rows) as row:
        softmax = _Softmax(merged, row, head_size)
        softmax.largest[0], softmax.denominators[0] = maximum(_LOWEST, stage.sinks[head * group + row % group]), 1.0
    state = Pointer.at(where(shared, (stage.partials + item * floats).address, own.address), f32)
    with k.loop(share, where(shared, share + 1, sections)) as section:
        _clear(k, state, rows, head_size)
        _Section(k, space, stage, span, head, group, head_size, span_tokens).run(
            first_section + section, queries, state
        )
        with k.when(~shared):
            _merge(k, merged, state, rows, head_size)
    with k.when(shared):
        with k.when((stage.arrivals + index).fetch_add(k.constant(i64, 1)) < sections - 1):
            k.give()  # the last to arrive merges
        stage.arrivals[index] = 0
        with k.loop(sections) as section:
            _merge(k, merged, stage.partials + (index * shares + section) * floats, rows, head_size)

    with k.loop(rows) as row:
        softmax, output = _Softmax(merged, row, head_size), channels(stage.output, stage.output_stride, row)
        inverse = 1.0 / softmax.denominators.load(k.isa.lanes).sum()
        for channel, lanes in vectors(k, head_size):
            (output + channel).store((softmax.sums + channel).load(lanes) * inverse)


def _clear(k: Kernel, states: Pointer, rows: Value, head_size: int) -> None:
    with k.loop(rows) as row:
        softmax = _Softmax(states, row, head_size)
        softmax.sums.store(k.constant(f32[round_up(head_size, 16) + 16], 0))
        softmax.largest.store(_LOWEST)


def _merge(k: Kernel, merged: Pointer, states: Pointer, rows: Value, head_size: int) -> None:
    with k.loop(rows) as row:
        into, other = _Softmax(merged, row, head_size), _Softmax(states, row, head_size)
        largest = maximum(into.largest[0], other.largest[0])
        kept, added = exp(into.largest[0] - largest), exp(other.largest[0] - largest)
        into.largest[0] = largest
        for offset, lanes in vectors(k, round_up(head_size, 16) + 16):  # the denominators too
            place = into.sums + offset
            place.store(fma((other.sums + offset).load(lanes), added, place.load(lanes) * kept))


class _Section:
    def __init__(
        self,
        k: Kernel,
        space: Workspace,
        stage: Attend,
        span: Span,
        head: Value,
        group: int,
        head_size: int,
        span_tokens: int,
    ) -> None:
        self._k, self._stage, self._head, self._group, self._size = k, stage, head, group, head_size
        self._position, self._count, self._pages = span.position, span.count, span.pages
        self._most_rows = span_tokens * group
        self._scores = space.take(f32, self._most_rows * PAGE_TOKENS)
        self._decays = space.take(f32, self._most_rows)

    def run(self, section: Value, queries: Pointer, states: Pointer) -> None:
        k, size, rows = self._k, self._size, self._count * self._group
        last_page = (self._position + self._count - 1) // PAGE_TOKENS
        first_page = section * (SECTION_TOKENS // PAGE_TOKENS)
        stop_page = minimum(first_page + SECTION_TOKENS // PAGE_TOKENS, last_page + 1)
        with k.loop(maximum(first_page, (self._position + 1 - self._stage.window) // PAGE_TOKENS), stop_page) as page:
            keys = self._stage.keys(self._pages[page], self._head, size)
            next_keys = self._stage.keys(self._pages[minimum(page + 1, last_page)], self._head, size)
            values, start = values_after(keys, size), page * PAGE_TOKENS
            # Rows before the page see none of it. Slots past the span's end may hold anything, and are never weighed.
            first_row = maximum(start - self._position, 0) * self._group
            filled = minimum(self._position + self._count - start, PAGE_TOKENS)
            self._multiply(
                (first_row, rows),
                left=lambda row: queries + row * size,
                right=keys,
                depth=k.constant(i64, size),
                width=PAGE_TOKENS,
                output=lambda row: self._scores + row * PAGE_TOKENS,
                decays=None,
                upcoming=values,
            )
            with k.loop(first_row, rows) as row:
                self._weigh(row, self._position + row // self._group - start, _Softmax(states, row, size))
            self._multiply(
                (first_row, rows),
                left=lambda row: self._scores + row * PAGE_TOKENS,
                right=values,
                depth=filled,
                width=size,
                output=lambda row: _Softmax(states, row, size).sums,
                decays=self._decays,
                upcoming=next_keys,
            )

    def _weigh(self, row: Value, last_visible: Value, softmax: _Softmax) -> None:
        """Turn a row's scores into weights, and note by how much the earlier pages' sums must shrink."""
        k, lanes = self._k, self._k.isa.lanes
        places = {first: self._scores + row * PAGE_TOKENS + first for first in range(0, PAGE_TOKENS, lanes)}
        first_visible = maximum(last_visible + 1 - self._stage.window, 0)
        with k.when((last_visible < PAGE_TOKENS - 1) | (first_visible > 0)):
            for first, place in places.items():
                slots = k.constant(i32[lanes], range(first, first + lanes))
                visible = (slots >= first_visible.to(i32)) & (slots <= last_visible.to(i32))
                place.store(where(visible, place.load(lanes), -math.inf))
        before = softmax.largest[0]
        largest = maximum(places[0].load(PAGE_TOKENS).max(), before)
        decay = exp(before - largest)
        denominators = softmax.denominators.load(lanes) * decay
        for place in places.values():
            weights = exp(place.load(lanes) - largest)
            place.store(weights)
            denominators += weights
        softmax.denominators.store(denominators)
        softmax.largest[0], self._decays[row] = largest, decay

    def _multiply(
        self,
        rows: tuple[Value, Value],
        left: Callable[[Value], Pointer],
        right: Pointer,
        depth: Value,
        width: int,
        output: Callable[[Value], Pointer],
        decays: Pointer | None,
        upcoming: Pointer,
    ) -> None:
        """output[row] = output[row] * decays[row] + left[row] @ right, where `right` is float16 [depth, width]."""
        k, lanes = self._k, self._k.isa.lanes
        tile_width = (k.isa.registers - 4) // (_TILE_ROWS + 1) * lanes if k.isa.registers > 16 else 2 * lanes

        def tile(row: Value, count: int, column: Value | int, columns: int) -> None:
            pieces = [(offset, min(lanes, columns - offset)) for offset in range(0, columns, lanes)]
            sums = {(r, offset): k.variable(f32[n]) for r in range(count) for offset, n in pieces}
            outputs, lefts = [output(row + r) + column for r in range(count)], [left(row + r) for r in range(count)]
            for (r, offset), total in sums.items() if decays else ():
                assert decays
                total.value = (outputs[r] + offset).load(total.value.lanes) * decays[row + r]
            with k.loop(depth) as step:
                at = step * width + column
                for line in range(0, columns, 32):
                    (upcoming + at + line).prefetch()
                halves = [from_half((right + at + offset).load(n)) for offset, n in pieces]
                for r in range(count):
                    factor = lefts[r][step]
                    for (offset, _), half in zip(pieces, halves, strict=True):
                        sums[r, offset].value = fma(half, factor, sums[r, offset].value)
            for (r, offset), total in sums.items():
                (outputs[r] + offset).store(total.value)

        whole = width - width % tile_width
        with k.loop(*rows, _TILE_ROWS) as row:
            counts = [n for n in range(_TILE_ROWS, 0, -1) if n % math.gcd(self._group, _TILE_ROWS) == 0]
            for count in k.cases(minimum(rows[1] - row, _TILE_ROWS), counts):
                with k.loop(0, whole, tile_width) as column:
                    tile(row, count, column, tile_width)
                if width > whole:
                    tile(row, count, whole, width - whole)
