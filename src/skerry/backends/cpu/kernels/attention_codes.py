"""Attention's two products on quantized pages.

Codes are unpacked in registers and multiplied as 16-bit integers. Queries and weights are rounded to 15 bits, each row
by itself, which is far finer than the codes. Sums are exact, so they do not depend on how rows are tiled.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from skerry.backends.cpu.kernels.attention_items import Attend, AttentionShape, Item
from skerry.backends.cpu.kernels.attention_reader import Page, Reader, Rows
from skerry.backends.cpu.kernels.centres import TURN_ONE
from skerry.backends.cpu.kernels.codes import mixed, unmix
from skerry.backends.cpu.kernels.loops import copy, dot, padded, vectors, widen
from skerry.backends.cpu.kernels.pages import transposed
from skerry.backends.cpu.kernels.rotary import interleave, load_pairs
from skerry.backends.cpu.kernels.scheduling import Workspace
from skerry.backends.cpu.vector import (
    LINE_BYTES,
    Kernel,
    Pointer,
    Value,
    f32,
    fma,
    from_bfloat,
    i8,
    i16,
    i32,
    maximum,
    minimum,
    nearest_int,
    u32,
    where,
)
from skerry.cache.codes import SHARE_ONE, SMALLEST_SCALE, Codes
from skerry.cache.layout import PAGE_TOKENS

_PEAK = 32767
_LINE_WORDS = LINE_BYTES // 2

Pieces = Sequence[tuple[Value | int, int]]
Steps = Iterator[tuple[Value, list[Value]]]  # which pair of a row's words meets which vectors of pairs


class _Words:
    """For each row, a vector as int16 and what one step of it is worth."""

    def __init__(self, k: Kernel, space: Workspace, rows: int, size: int) -> None:
        self._k, self._size = k, size
        self._words, self.units = space.take(i16, rows * size), space.take(f32, rows)

    def pair(self, row: Value, index: Value) -> Value:
        return (self._words + row * self._size).cast(u32)[index]

    def put(self, row: Value, x: Pointer, magnitude: Value, peak: int) -> None:
        """Round `x` so that `magnitude` would become `peak`."""
        magnitude = maximum(SMALLEST_SCALE, magnitude)
        self.units[row], inverse = magnitude * (1 / peak), peak / magnitude
        for channel, lanes in vectors(self._k, self._size):
            (self._words + row * self._size + channel).store(nearest_int((x + channel).load(lanes) * inverse).to(i16))


class CodeReader(Reader):
    def __init__(self, k: Kernel, space: Workspace, stage: Attend, item: Item, shape: AttentionShape) -> None:
        super().__init__(k, space, stage, item, shape)
        assert shape.codes
        self._head, rows = shape.codes, shape.most_rows
        self._queries = _Words(k, space, rows, self._head.keys.padded)
        self._latent_queries = _Words(k, space, rows, self._head.values.padded if shape.latent else 0)
        self._weights = _Words(k, space, rows, PAGE_TOKENS)
        self._plain_queries = space.take(f32, rows * self._head.keys.size)
        self._waves = _Words(k, space, rows, 2 * shape.pairs)  # a score with the centre, as cosines and sines
        self._levels = space.take(f32, rows)  # and its part from channels that do not turn

    def take_query(self, row: Value, source: Pointer) -> None:
        k, head, own = self._k, self._head, source + (self._shape.latent or 0)
        parts = [(own, head.keys, self._queries), (source, head.values, self._latent_queries)]
        for channels, codes, words in parts if self._shape.latent else parts[:1]:
            x, safe = mixed(k, channels, codes), (2**31 - 1) // (-codes.lowest * codes.padded)
            words.put(row, x, _largest(k, x, codes.padded), min(_PEAK, safe))
            words.units[row] *= self._stage.score_scale
        if head.centred:
            copy(k, own, self._plain_queries + row * head.keys.size, head.keys.size)

    def page(self, number: Value, filled: Value) -> Page:
        head = self._head
        if not self._shape.block_tokens:
            stored, following = self._item.page_and_next(number, head.page_words)
            for word in range(head.key_scales_at, head.page_words, _LINE_WORDS):
                (following + word).prefetch()
            return Page(stored, stored, following)
        key_words = head.keys.all_words
        parts = {0: key_words, head.values_at: head.values.all_words, head.key_scales_at: 1, head.value_scales_at: 1}
        stored = self._item.gather(self._space, number, filled, head.page_words, parts)
        return Page(transposed(self._k, self._space, stored, filled, key_words, paired=True), stored, None)

    def score(self, rows: Rows, page: Page, filled: Value) -> None:
        k, head, stored, lanes = self._k, self._head, page.stored, self._k.isa.lanes

        def scales(start: int) -> Callable[[Value | int], Value]:
            return lambda token: from_bfloat((stored + start + token).load(lanes))

        def shares(token: Value | int) -> Value:
            return ((stored + head.shares_at).cast(i8) + token).load(lanes).to(f32) * share_unit

        def level(row: Value, token: Value | int) -> Value:
            return shares(token) * self._levels[row] if head.centred else k.constant(f32, -0.0)  # adds nothing

        def so_far(row: Value, token: Value | int) -> Value:
            return (self.scores + row * PAGE_TOKENS + token).load(lanes)

        share_unit = self._stage.score_scale / SHARE_ONE
        if head.centred:
            self._meet_centre(rows, stored)
        keys = partial(self._key_steps, page.keys, head.keys, page.following)
        self._score(rows, self._queries, keys, scales(head.key_scales_at), level)
        self._prefetch_again(page, 2)
        if self._shape.latent:
            latents = transposed(k, self._space, stored + head.values_at, filled, head.values.words, paired=True)
            steps = partial(self._key_steps, latents, head.values, None)
            self._score(rows, self._latent_queries, steps, scales(head.value_scales_at), so_far)
        if self._shape.pairs:
            self._score(rows, self._waves, self._turn_steps, shares, so_far)

    def mix(self, rows: Rows, page: Page, filled: Value, sums: Callable[[Value], Pointer]) -> None:
        k, head, codes, lanes = self._k, self._head, self._head.values, self._k.isa.lanes
        self._prefetch_again(page, 3)
        with k.loop(*rows) as row:
            weights = self.scores + row * PAGE_TOKENS
            for token in range(0, PAGE_TOKENS, lanes):
                weight, scale = (weights + token).load(lanes), (page.stored + head.value_scales_at + token).load(lanes)
                (weights + token).store(where(weight > 0, weight * from_bfloat(scale), 0))
            self._weights.put(row, weights, _largest(k, weights, PAGE_TOKENS), _PEAK)

        def steps(pieces: Pieces, fields: range) -> Steps:
            with k.loop((filled + 1) >> 1) as pair:
                at = head.values_at + pair * (2 * codes.words)
                if page.following:  # two tokens' lines, in proportion to the pieces
                    for word in range(0, 2 * lanes * len(pieces), _LINE_WORDS):
                        (page.following + at + 2 * pieces[0][0] + word).prefetch()
                both = [
                    interleave(*((page.stored + at + word + token * codes.words).load(lanes) for token in range(2)))
                    for word, _ in pieces
                ]
                yield pair, [_field(words, codes, field) for field in fields for words in both]

        together = min(codes.fields, self._tile_vectors)
        for tile in self._row_tiles(rows):
            for pieces in self._column_tiles(codes.words, self._tile_vectors // together):
                for fields in (range(first, first + together) for first in range(0, codes.fields, together)):
                    columns = [(word + field * codes.words, count) for field in fields for word, count in pieces]
                    for row, totals in self._products(tile, self._weights, len(columns), steps(pieces, fields)):
                        for (column, count), total in zip(columns, totals, strict=True):
                            place = sums(row) + column
                            place.store(fma(place.load(count), self.decays[row], total[:count]))

    def finish(self, sums: Pointer) -> None:
        unmix(self._k, sums, self._head.values)

    def _prefetch_again(self, page: Page, quarter: int) -> None:
        """A few rows are scored faster than memory delivers, and the core drops the prefetches that it has no room for.

        So the later keys are asked for again around the softmax, which reads nothing.
        """
        words = self._head.values_at // 4
        for word in range(quarter * words, (quarter + 1) * words, _LINE_WORDS) if page.following else ():
            assert page.following
            (page.following + word).prefetch()

    def _meet_centre(self, rows: Rows, stored: Pointer) -> None:
        """A query's product with a centre that turns from token to token is a sum of cosines and sines."""
        k, head, size, pairs = self._k, self._head, self._head.keys.size, self._shape.pairs
        centre, waves = k.scratch(f32, size), k.scratch(f32, 2 * pairs or 1)
        widen(k, stored + head.centre_at, centre, size)
        with k.loop(*rows) as row:
            query, total = self._plain_queries + row * size, k.variable(f32[k.isa.lanes])
            for pair, lanes in vectors(k, pairs):
                (x, y), (u, v) = (load_pairs(a, pair, lanes, pairs, self._shape.interleaved) for a in (query, centre))
                cosines, sines = fma(x, u, y * v), fma(y, u, -(x * v))
                (waves + 2 * pair).store(interleave(cosines, sines))
                total.value += padded(abs(cosines) + abs(sines), k.isa.lanes)
            if pairs:
                self._waves.put(row, waves, total.value.sum(), _PEAK)  # by their sum, so that no product overflows
                self._waves.units[row] *= 1 / TURN_ONE
            self._levels[row] = dot(k, query + 2 * pairs, centre + 2 * pairs, size - 2 * pairs)

    def _score(
        self,
        rows: Rows,
        left: _Words,
        steps: Callable[[Pieces], Steps],
        factors: Callable[[Value | int], Value],
        addends: Callable[[Value, Value | int], Value],
    ) -> None:
        """scores[row] = left[row] @ steps * factors + addends(row), token by token."""
        for tile in self._row_tiles(rows):
            for pieces in self._column_tiles(PAGE_TOKENS, self._tile_vectors):
                by_row = self._products(tile, left, len(pieces), steps(pieces))
                for index, (token, _) in enumerate(pieces):
                    factor = factors(token)
                    scores = [fma(totals[index], factor, addends(row, token)) for row, totals in by_row]
                    for row, score in zip(tile, scores, strict=True):
                        (self.scores + row * PAGE_TOKENS + token).store(score)

    def _turn_steps(self, pieces: Pieces) -> Steps:
        table = self._stage.page_turns
        with self._k.loop(self._shape.pairs) as pair:
            yield pair, [(table + pair * PAGE_TOKENS + token).load(lanes) for token, lanes in pieces]

    def _key_steps(self, keys: Pointer, codes: Codes, upcoming: Pointer | None, pieces: Pieces) -> Steps:
        k, pairs, extra_pairs = self._k, codes.words // 2, codes.extra_words // 2
        # Each field is a pass over the words, and the passes share out the lines to prefetch.
        lines = math.ceil(codes.all_words * len(pieces) * k.isa.lanes / (_LINE_WORDS * pairs * codes.fields))
        for field in range(codes.fields):
            with k.loop(pairs) as pair:
                for line in range(lines if upcoming else 0):
                    assert upcoming
                    index = (field * pairs + pair) * lines + line
                    last = codes.all_words * PAGE_TOKENS - _LINE_WORDS
                    (upcoming + minimum(pieces[0][0] * codes.all_words + index * _LINE_WORDS, last)).prefetch()
                found = []
                for token, lanes in pieces:
                    numbers = _field((keys.cast(u32) + pair * PAGE_TOKENS + token).load(lanes), codes, field)
                    if extra_pairs:
                        index = pair.to(u32)
                        extra = (keys.cast(u32) + (pairs + index % extra_pairs) * PAGE_TOKENS + token).load(lanes)
                        numbers |= (extra >> index // extra_pairs * 4 + field).view(i16) & 1
                    found.append(numbers)
                yield pair + field * pairs, found

    def _products(self, tile: list[Value], left: _Words, count: int, steps: Steps) -> list[tuple[Value, list[Value]]]:
        """For each row, its products with `count` vectors of columns, as floats."""
        k = self._k
        sums = [[k.variable(i32[k.isa.lanes]) for _ in range(count)] for _ in tile]
        for pair, columns in steps:
            for row, totals in zip(tile, sums, strict=True):
                factor = left.pair(row, pair).splat(k.isa.lanes)
                for total, column in zip(totals, columns, strict=True):
                    total.value = k.isa.dot_words(total.value, column, factor)
        return [
            (row, [total.value.to(f32) * left.units[row] for total in totals])
            for row, totals in zip(tile, sums, strict=True)
        ]


def _field(words: Value, codes: Codes, field: int) -> Value:
    """One signed code from each 16-bit word. A 5-bit code's lowest bit is left 0."""
    width = 16 // codes.fields
    numbers = words.view(i16) << 16 - width * (field + 1) >> 16 - codes.bits
    return numbers & -2 if codes.extra_words else numbers


def _largest(k: Kernel, x: Pointer, size: int) -> Value:
    """The largest magnitude. Comparing the bits lets NaN win."""
    largest = k.variable(i32[k.isa.lanes])
    for channel, lanes in vectors(k, size):
        largest.value = maximum(largest.value, padded(abs((x + channel).load(lanes)).view(i32), k.isa.lanes))
    return largest.value.max().view(f32)
