"""Attention's two products on float16 pages."""

from collections.abc import Callable

from skerry.backends.cpu.kernels.attention_items import Attend, AttentionShape, Item
from skerry.backends.cpu.kernels.attention_reader import Page, Reader, Rows
from skerry.backends.cpu.kernels.loops import vectors
from skerry.backends.cpu.kernels.pages import transposed, values_after
from skerry.backends.cpu.kernels.scheduling import Workspace
from skerry.backends.cpu.vector import Kernel, Pointer, Value, f32, fma, from_half
from skerry.cache.layout import PAGE_TOKENS


class HalfReader(Reader):
    def __init__(self, k: Kernel, space: Workspace, stage: Attend, item: Item, shape: AttentionShape) -> None:
        super().__init__(k, space, stage, item, shape)
        self._size = shape.key_size
        self._queries = space.take(f32, shape.most_rows * shape.key_size)

    def take_query(self, row: Value, source: Pointer) -> None:
        scale = self._stage.score_scale
        for channel, lanes in vectors(self._k, self._size):
            (self._queries + row * self._size + channel).store((source + channel).load(lanes) * scale)

    def page(self, number: Value, filled: Value) -> Page:
        size, following = self._size, None
        if self._shape.block_tokens:
            parts = {0: size, size * PAGE_TOKENS: size}
            stored = self._item.gather(self._space, number, filled, 2 * size * PAGE_TOKENS, parts)
        else:
            stored, following = self._item.page_and_next(number, 2 * size * PAGE_TOKENS)
        by_token = self._shape.block_tokens or self._shape.latent
        return Page(transposed(self._k, self._space, stored, filled, size) if by_token else stored, stored, following)

    def score(self, rows: Rows, page: Page, filled: Value) -> None:
        self._multiply(
            rows,
            left=lambda row: self._queries + row * self._size,
            right=(page.keys, PAGE_TOKENS),
            depth=self._size,
            width=PAGE_TOKENS,
            output=lambda row: self.scores + row * PAGE_TOKENS,
            decays=None,
            upcoming=None if self._shape.latent or not page.following else self._values(page),
        )

    def mix(self, rows: Rows, page: Page, filled: Value, sums: Callable[[Value], Pointer]) -> None:
        self._multiply(
            rows,
            left=lambda row: self.scores + row * PAGE_TOKENS,
            right=(self._values(page), self._size),
            depth=filled,
            width=self._shape.value_size,
            output=sums,
            decays=self.decays,
            upcoming=page.following,
        )

    def finish(self, sums: Pointer) -> None:
        """They are that already."""

    def _values(self, page: Page) -> Pointer:
        return page.stored if self._shape.latent else values_after(page.stored, self._size)

    def _multiply(
        self,
        rows: Rows,
        left: Callable[[Value], Pointer],
        right: tuple[Pointer, int],
        depth: Value | int,
        width: int,
        output: Callable[[Value], Pointer],
        decays: Pointer | None,
        upcoming: Pointer | None,
    ) -> None:
        """output[row] = output[row] * decays[row] + left[row] @ right, where `right` is float16 rows and a stride."""
        k = self._k
        for tile in self._row_tiles(rows):
            for pieces in self._column_tiles(width, self._tile_vectors):
                sums = [[k.variable(f32[lanes]) for _, lanes in pieces] for _ in tile]
                places = [[output(row) + column for column, _ in pieces] for row in tile]
                for row, totals, own in zip(tile, sums, places, strict=True) if decays else ():
                    assert decays
                    for total, place in zip(totals, own, strict=True):
                        total.value = place.load(total.value.lanes) * decays[row]
                with k.loop(depth) as step:
                    at = step * right[1]
                    if upcoming:
                        for column, _ in pieces[:: 32 // k.isa.lanes]:
                            (upcoming + at + column).prefetch()
                    halves = [from_half((right[0] + at + column).load(lanes)) for column, lanes in pieces]
                    for row, totals in zip(tile, sums, strict=True):
                        factor = left(row)[step]
                        for total, half in zip(totals, halves, strict=True):
                            total.value = fma(half, factor, total.value)
                for totals, own in zip(sums, places, strict=True):
                    for total, place in zip(totals, own, strict=True):
                        place.store(total.value)
