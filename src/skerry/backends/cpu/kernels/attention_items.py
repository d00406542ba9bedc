"""What an item of the attention stage works on: which query rows, and where their keys and values come from."""

from dataclasses import dataclass

from skerry.backends.cpu.kernels.pages import Paged, transpose, values_after
from skerry.backends.cpu.kernels.scheduling import Workspace
from skerry.backends.cpu.vector import (
    Kernel,
    Pointer,
    Value,
    address,
    f32,
    i32,
    i64,
    integer,
    maximum,
    minimum,
    real,
    u16,
)
from skerry.cache.layout import PAGE_TOKENS


@dataclass(frozen=True)
class AttentionShape:
    group: int  # query heads in an item
    key_size: int
    span_tokens: int
    latent: int | None = None  # if set, there is one cached head, and queries and outputs have a row for each head
    block_tokens: int | None = None  # if set, an item is one token, which reads the blocks that it chose

    @property
    def value_size(self) -> int:
        return self.latent or self.key_size

    @property
    def most_rows(self) -> int:
        return self.group * (1 if self.block_tokens else self.span_tokens)


class Attend(Paged):
    queries = address()
    queries_stride = integer()
    output = address()  # may be the queries
    output_stride = integer()
    score_scale = real()
    window = integer()
    sinks = address(f32)  # or null
    sections = address(i64)  # items for each head and span: 1, or one for each section of the longest context
    partials = address(f32)  # a softmax state for each item
    arrivals = address(i64)  # zero between stages
    tokens = address(i64)  # in the step
    chosen = address()  # for each token, the numbers of its blocks in order, the unfinished one last
    chosen_stride = integer()
    most_chosen = integer()  # whole blocks


@dataclass(frozen=True)
class Page:
    keys: Pointer  # [channel, token]
    values: Pointer  # [token, a key's channels]
    after_keys: Pointer | None = None  # what to prefetch while they are read
    after_values: Pointer | None = None


class Item:
    """Chosen blocks are gathered into pages, where they stand for a shorter sequence that ends at `position`."""

    def __init__(self, k: Kernel, stage: Attend, shape: AttentionShape, index: Value) -> None:
        self._k, self._stage, self._shape = k, stage, shape
        self._head, self._span = stage.head_and_span(index)
        self._first, self.count, self.position = self._span.first, self._span.count, self._span.position
        if shape.block_tokens:
            self._head, offset = self._head // shape.span_tokens, self._head % shape.span_tokens
            self._first, self.count = self._first + offset, minimum(self.count - offset, 1)
            unread = maximum((self.position + offset + 1) // shape.block_tokens - stage.most_chosen, 0)
            self.position += offset - unread * shape.block_tokens
        self.last_page = (self.position + self.count - 1) // PAGE_TOKENS

    def query_head(self, row: Value) -> Value:
        return self._head * self._shape.group + row % self._shape.group

    def channels(self, buffer: Pointer, stride: Value, row: Value) -> Pointer:
        token, head = self._first + row // self._shape.group, self.query_head(row)
        if self._shape.latent:
            return (buffer + (head * self._stage.tokens[0] + token) * stride).cast(f32)
        return (buffer + token * stride).cast(f32) + head * self._shape.key_size

    def page(self, space: Workspace, number: Value, filled: Value) -> Page:
        shape, size = self._shape, self._shape.key_size
        if shape.block_tokens:
            gathered = self._gather(space, number * PAGE_TOKENS, filled, shape.block_tokens)
            return Page(self._transposed(space, gathered, filled), values_after(gathered, size))
        stored, following = (
            self._stage.keys(self._span.pages[page], 0 if shape.latent else self._head, size)
            for page in (number, minimum(number + 1, self.last_page))
        )
        if shape.latent:
            return Page(self._transposed(space, stored, filled), stored, after_values=following)
        return Page(stored, values_after(stored, size), values_after(stored, size), following)

    def _transposed(self, space: Workspace, keys: Pointer, filled: Value) -> Pointer:
        target = space.take(u16, self._shape.key_size * PAGE_TOKENS)
        transpose(self._k, keys, target, filled, self._shape.key_size)
        return target

    def _gather(self, space: Workspace, start: Value, filled: Value, block_tokens: int) -> Pointer:
        k, stage, size = self._k, self._stage, self._shape.key_size
        page, chosen = space.take(u16, 2 * size * PAGE_TOKENS), (stage.chosen + self._first * stage.chosen_stride)
        with k.loop(filled) as slot:
            block, within = (start + slot) // block_tokens, (start + slot) % block_tokens
            key = stage.token(self._span, chosen.cast(i32)[block].to(i64) * block_tokens + within, self._head, size)
            for half in (0, size * PAGE_TOKENS):
                for channel in range(0, size, 2 * k.isa.lanes):
                    lanes = min(2 * k.isa.lanes, size - channel)
                    (page + slot * size + (half + channel)).store((key + (half + channel)).load(lanes))
        return page
