"""What an item of the attention stage works on: which query rows, and where their keys and values come from."""

from dataclasses import dataclass

from skerry.backends.cpu.kernels.pages import Paged, copy_words
from skerry.backends.cpu.kernels.scheduling import Workspace
from skerry.backends.cpu.vector import (
    Kernel,
    Pointer,
    Strided,
    Value,
    address,
    f32,
    i32,
    i64,
    integer,
    maximum,
    minimum,
    real,
    strided,
    u16,
    u32,
)
from skerry.cache.codes import CodedHead
from skerry.cache.layout import PAGE_TOKENS


@dataclass(frozen=True)
class AttentionShape:
    group: int  # query heads in an item
    key_size: int
    span_tokens: int
    latent: int | None = None  # if set, there is one cached head, and queries and outputs have a row for each head
    block_tokens: int | None = None  # if set, an item is one token, which reads the blocks that it chose
    codes: CodedHead | None = None  # None for float16
    pairs: int = 0  # how keys are rotated, where their centre turns
    interleaved: bool = False

    @property
    def value_size(self) -> int:
        return self.latent or self.key_size

    @property
    def most_rows(self) -> int:
        return self.group * (1 if self.block_tokens else self.span_tokens)


class Attend(Paged):
    queries = strided(f32)
    output = strided(f32)  # may be the queries
    score_scale = real()
    window = integer()
    sinks = address(f32)  # or null
    sections = address(i64)  # items for each head and span: 1, or one for each section of the longest context
    partials = address(f32)  # a softmax state for each item
    arrivals = address(i64)  # zero between stages; a line for each head and span, or threads would fight over it
    tokens = address(i64)  # in the step
    chosen = strided(i32)  # for each token, the numbers of its blocks in order, the unfinished one last
    most_chosen = integer()  # whole blocks
    page_turns = address(u32)  # see `turns_as_words`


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

    def channels(self, buffer: Strided, row: Value) -> Pointer:
        token, head = self._first + row // self._shape.group, self.query_head(row)
        if self._shape.latent:
            return buffer[head * self._stage.tokens[0] + token]
        return buffer[token] + head * self._shape.key_size

    def page_and_next(self, number: Value, words: int) -> tuple[Pointer, Pointer]:
        """The head's part of a page, and of the page to prefetch."""
        head = 0 if self._shape.latent else self._head
        this, following = (
            self._stage.head(self._span.pages[page], head, words)
            for page in (number, minimum(number + 1, self.last_page))
        )
        return this, following

    def gather(self, space: Workspace, number: Value, filled: Value, words: int, parts: dict[int, int]) -> Pointer:
        """A page of chosen tokens. `parts` has the start of each array in a head's part, and a token's words in it."""
        k, stage, block_tokens = self._k, self._stage, self._shape.block_tokens
        assert block_tokens
        page, chosen = space.take(u16, words), stage.chosen[self._first]
        with k.loop(filled) as slot:
            place = number * PAGE_TOKENS + slot
            position = chosen[place // block_tokens].to(i64) * block_tokens + place % block_tokens
            source = stage.head(self._span.pages[position // PAGE_TOKENS], self._head, words)
            for start, count in parts.items():
                copy_words(k, source + start + position % PAGE_TOKENS * count, page + start + slot * count, count)
        return page
