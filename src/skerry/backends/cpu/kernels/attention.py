"""Causal attention over the paged cache, with an online softmax.

A row is one query head of one token. Every row that shares a cached head meets each page while it is in the nearest
cache. The context is cut into sections at fixed positions, and the sections' results are merged in order, whether one
thread works through them or many take one each. A row's result is therefore the same bits in any step.
"""

import math
from collections.abc import Callable

from skerry.backends.cpu.kernels.attention_items import Attend, AttentionShape, Item
from skerry.backends.cpu.kernels.rows import vectors
from skerry.backends.cpu.kernels.scheduling import Workspace
from skerry.backends.cpu.kernels.softmax import LOWEST, Softmax, clear, merge, state_floats
from skerry.backends.cpu.vector import (
    Kernel,
    Pointer,
    Value,
    exp,
    f32,
    fma,
    from_half,
    i32,
    i64,
    maximum,
    minimum,
    where,
)
from skerry.cache.layout import PAGE_TOKENS

SECTION_TOKENS = 4 * PAGE_TOKENS
_TILE_ROWS = 6


def attend(
    k: Kernel, group: int, key_size: int, span_tokens: int, latent: int | None = None, block_tokens: int | None = None
) -> None:
    """One item is some rows of one span that share a cached head, over the whole context or one section of it."""
    shape = AttentionShape(group, key_size, span_tokens, latent, block_tokens)
    stage, number, space = Attend(k.pointer()), k.integer(), Workspace(k)
    shares, size = stage.sections[0], shape.value_size
    index, share = number // shares, number % shares
    item = Item(k, stage, shape, index)
    rows, floats = item.count * shape.group, state_floats(shape.most_rows, size)
    first_section = maximum(item.position + 1 - stage.window, 0) // SECTION_TOKENS
    sections = (item.position + item.count + (SECTION_TOKENS - 1)) // SECTION_TOKENS - first_section
    shared = (shares > 1) & (sections > 1)
    with k.when((share >= sections) | (item.count < 1)):
        k.give()

    queries = space.take(f32, shape.most_rows * shape.key_size)
    with k.loop(rows) as row:
        source, scale = item.channels(stage.queries, stage.queries_stride, row), stage.score_scale
        for channel, lanes in vectors(k, shape.key_size):
            (queries + row * shape.key_size + channel).store((source + channel).load(lanes) * scale)

    merged, own = space.take(f32, floats), space.take(f32, floats)
    clear(k, merged, rows, size)
    with k.when(stage.sinks.address.differs(0)), k.loop(rows) as row:
        softmax = Softmax(merged, row, size)
        softmax.largest[0], softmax.denominators[0] = maximum(LOWEST, stage.sinks[item.query_head(row)]), 1.0
    state = Pointer.at(where(shared, (stage.partials + number * floats).address, own.address), f32)
    with k.loop(share, where(shared, share + 1, sections)) as section:
        clear(k, state, rows, size)
        _Section(k, space, item, shape, stage.window).run(first_section + section, queries, state)
        with k.when(~shared):
            merge(k, merged, state, rows, size)
    with k.when(shared):
        with k.when((stage.arrivals + index).fetch_add(k.constant(i64, 1)) < sections - 1):
            k.give()  # the last to arrive merges
        stage.arrivals[index] = 0
        with k.loop(sections) as section:
            merge(k, merged, stage.partials + (index * shares + section) * floats, rows, size)

    with k.loop(rows) as row:
        softmax, output = Softmax(merged, row, size), item.channels(stage.output, stage.output_stride, row)
        inverse = 1.0 / softmax.denominators.load(k.isa.lanes).sum()
        for channel, lanes in vectors(k, size):
            (output + channel).store((softmax.sums + channel).load(lanes) * inverse)


class _Section:
    def __init__(self, k: Kernel, space: Workspace, item: Item, shape: AttentionShape, window: Value) -> None:
        self._k, self._space, self._item, self._shape, self._window = k, space, item, shape, window
        self._scores = space.take(f32, shape.most_rows * PAGE_TOKENS)
        self._decays = space.take(f32, shape.most_rows)

    def run(self, section: Value, queries: Pointer, states: Pointer) -> None:
        k, item, shape = self._k, self._item, self._shape
        rows, size = item.count * shape.group, shape.value_size
        first_page = section * (SECTION_TOKENS // PAGE_TOKENS)
        stop_page = minimum(first_page + SECTION_TOKENS // PAGE_TOKENS, item.last_page + 1)
        with k.loop(maximum(first_page, (item.position + 1 - self._window) // PAGE_TOKENS), stop_page) as number:
            # Rows before the page see none of it. Slots past the span's end may hold anything, and are never weighed.
            start = number * PAGE_TOKENS
            first_row = maximum(start - item.position, 0) * shape.group
            filled = minimum(item.position + item.count - start, PAGE_TOKENS)
            page = item.page(self._space, number, filled)
            self._multiply(
                (first_row, rows),
                left=lambda row: queries + row * shape.key_size,
                right=(page.keys, PAGE_TOKENS),
                depth=k.constant(i64, shape.key_size),
                width=PAGE_TOKENS,
                output=lambda row: self._scores + row * PAGE_TOKENS,
                decays=None,
                upcoming=page.after_keys,
            )
            with k.loop(first_row, rows) as row:
                self._weigh(row, item.position + row // shape.group - start, Softmax(states, row, size))
            self._multiply(
                (first_row, rows),
                left=lambda row: self._scores + row * PAGE_TOKENS,
                right=(page.values, shape.key_size),
                depth=filled,
                width=size,
                output=lambda row: Softmax(states, row, size).sums,
                decays=self._decays,
                upcoming=page.after_values,
            )

    def _weigh(self, row: Value, last_visible: Value, softmax: Softmax) -> None:
        """Turn a row's scores into weights, and note by how much the earlier pages' sums must shrink."""
        k, lanes = self._k, self._k.isa.lanes
        places = {first: self._scores + row * PAGE_TOKENS + first for first in range(0, PAGE_TOKENS, lanes)}
        first_visible = maximum(last_visible + 1 - self._window, 0)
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
        right: tuple[Pointer, int],
        depth: Value,
        width: int,
        output: Callable[[Value], Pointer],
        decays: Pointer | None,
        upcoming: Pointer | None,
    ) -> None:
        """output[row] = output[row] * decays[row] + left[row] @ right, where `right` is float16 rows and a stride."""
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
                at = step * right[1] + column
                if upcoming:
                    for line in range(0, columns, 32):
                        (upcoming + at + line).prefetch()
                halves = [from_half((right[0] + at + offset).load(n)) for offset, n in pieces]
                for r in range(count):
                    factor = lefts[r][step]
                    for (offset, _), half in zip(pieces, halves, strict=True):
                        sums[r, offset].value = fma(half, factor, sums[r, offset].value)
            for (r, offset), total in sums.items():
                (outputs[r] + offset).store(total.value)

        whole = width - width % tile_width
        with k.loop(*rows, _TILE_ROWS) as row:
            counts = [n for n in range(_TILE_ROWS, 0, -1) if n % math.gcd(self._shape.group, _TILE_ROWS) == 0]
            for count in k.cases(minimum(rows[1] - row, _TILE_ROWS), counts):
                with k.loop(0, whole, tile_width) as column:
                    tile(row, count, column, tile_width)
                if width > whole:
                    tile(row, count, whole, width - whole)
