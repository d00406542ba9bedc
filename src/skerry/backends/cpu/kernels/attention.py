"""Causal attention over the paged cache, with an online softmax.

A row is one query head of one token. Every row that shares a cached head meets each page while it is in the nearest
cache. The context is cut into sections at fixed positions, and the sections' results are merged in order, whether one
thread works through them or many take one each. A row's result is therefore the same bits in any step.
"""

import math

from skerry.backends.cpu.kernels.attention_codes import CodeReader
from skerry.backends.cpu.kernels.attention_halves import HalfReader
from skerry.backends.cpu.kernels.attention_items import Attend, AttentionShape, Item
from skerry.backends.cpu.kernels.attention_reader import Reader
from skerry.backends.cpu.kernels.loops import vectors
from skerry.backends.cpu.kernels.scheduling import LINE_WORDS, Workspace
from skerry.backends.cpu.kernels.softmax import LOWEST, Softmax, clear, merge, state_floats
from skerry.backends.cpu.vector import Kernel, Pointer, Value, exp2, f32, i32, i64, maximum, minimum, where
from skerry.cache.layout import PAGE_TOKENS

SECTION_TOKENS = 4 * PAGE_TOKENS


def attend(k: Kernel, shape: AttentionShape) -> None:
    """One item is some rows of one span that share a cached head, over the whole context or one section of it."""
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

    reader = (CodeReader if shape.codes else HalfReader)(k, space, stage, item, shape)
    with k.loop(rows) as row:
        reader.take_query(row, item.channels(stage.queries, row))

    merged, own = space.take(f32, floats), space.take(f32, floats)
    clear(k, merged, rows, size)
    with k.when(stage.sinks.address.differs(0)), k.loop(rows) as row:
        softmax = Softmax(merged, row, size)
        softmax.largest[0], softmax.denominators[0] = maximum(LOWEST, stage.sinks[item.query_head(row)]), 1.0
    state = Pointer.at(where(shared, (stage.partials + number * floats).address, own.address), f32)
    with k.loop(share, where(shared, share + 1, sections)) as section:
        clear(k, state, rows, size)
        _Section(k, item, shape, stage.window, reader).run(first_section + section, state)
        with k.when(~shared):
            merge(k, merged, state, rows, size)
    with k.when(shared):
        with k.when((stage.arrivals + index * LINE_WORDS).fetch_add(k.constant(i64, 1)) < sections - 1):
            k.give()  # the last to arrive merges
        stage.arrivals[index * LINE_WORDS] = 0
        with k.loop(sections) as section:
            merge(k, merged, stage.partials + (index * shares + section) * floats, rows, size)

    with k.loop(rows) as row:
        softmax, output = Softmax(merged, row, size), item.channels(stage.output, row)
        inverse = 1.0 / softmax.denominators.load(k.isa.lanes).sum()
        reader.finish(softmax.sums)
        for channel, lanes in vectors(k, size):
            (output + channel).store((softmax.sums + channel).load(lanes) * inverse)


class _Section:
    def __init__(self, k: Kernel, item: Item, shape: AttentionShape, window: Value, reader: Reader) -> None:
        self._k, self._item, self._shape, self._window, self._reader = k, item, shape, window, reader

    def run(self, section: Value, states: Pointer) -> None:
        k, item, shape = self._k, self._item, self._shape
        rows, size = item.count * shape.group, shape.value_size
        first_page = section * (SECTION_TOKENS // PAGE_TOKENS)
        stop_page = minimum(first_page + SECTION_TOKENS // PAGE_TOKENS, item.last_page + 1)
        with k.loop(maximum(first_page, (item.position + 1 - self._window) // PAGE_TOKENS), stop_page) as number:
            # Rows before the page see none of it. Slots past the span's end may hold anything, and are never weighed.
            start = number * PAGE_TOKENS
            first_row = maximum(start - item.position, 0) * shape.group
            filled = minimum(item.position + item.count - start, PAGE_TOKENS)
            page = self._reader.page(number, filled)
            self._reader.score((first_row, rows), page, filled)
            # Three short loops, where one long chain for each row would leave the core waiting.
            with k.loop(first_row, rows) as row:
                self._raise_largest(row, item.position + row // shape.group - start, Softmax(states, row, size))
            with k.loop(first_row, rows, k.isa.lanes) as row:
                (self._reader.decays + row).store(exp2((self._reader.decays + row).load(k.isa.lanes)))
            with k.loop(first_row, rows) as row:
                self._weigh(row, Softmax(states, row, size))
            self._reader.mix((first_row, rows), page, filled, lambda row: Softmax(states, row, size).sums)

    def _scores(self, row: Value) -> dict[int, Pointer]:
        return {
            first: self._reader.scores + row * PAGE_TOKENS + first for first in range(0, PAGE_TOKENS, self._k.isa.lanes)
        }

    def _raise_largest(self, row: Value, last_visible: Value, softmax: Softmax) -> None:
        """Mask a row's scores, and note the logarithm of how much the earlier pages' sums must shrink."""
        k, lanes, places = self._k, self._k.isa.lanes, self._scores(row)
        first_visible = maximum(last_visible + 1 - self._window, 0)
        with k.when((last_visible < PAGE_TOKENS - 1) | (first_visible > 0)):
            for first, place in places.items():
                slots = k.constant(i32[lanes], range(first, first + lanes))
                visible = (slots >= first_visible.to(i32)) & (slots <= last_visible.to(i32))
                place.store(where(visible, place.load(lanes), -math.inf))
        before = softmax.largest[0]
        largest = maximum(places[0].load(PAGE_TOKENS).max(), before)
        softmax.largest[0], self._reader.decays[row] = largest, before - largest

    def _weigh(self, row: Value, softmax: Softmax) -> None:
        """Turn a row's scores into weights."""
        lanes, largest = self._k.isa.lanes, softmax.largest[0]
        denominators = softmax.denominators.load(lanes) * self._reader.decays[row]
        for place in self._scores(row).values():
            weights = exp2(place.load(lanes) - largest)
            place.store(weights)
            denominators += weights
        softmax.denominators.store(denominators)
