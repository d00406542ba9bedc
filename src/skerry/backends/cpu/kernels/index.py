"""How indexed attention chooses blocks of tokens. Each kernel is a stage, since each reads what the last one wrote.

A page holds index keys as [token, channel]. A block's pooled key takes the place of its last token's, which nothing
needs again: a sequence that resumes inside the block writes that token anew.
"""

from dataclasses import dataclass

from skerry.backends.cpu.kernels.loops import copy, copy_normed, padded, vectors
from skerry.backends.cpu.kernels.pages import Paged, Span
from skerry.backends.cpu.kernels.rotary import rotate
from skerry.backends.cpu.kernels.scheduling import WORKSPACE_BYTES, Workspace
from skerry.backends.cpu.vector import (
    Kernel,
    Pointer,
    Value,
    address,
    f32,
    fma,
    i32,
    i64,
    integer,
    maximum,
    minimum,
    real,
    strided,
    where,
)
from skerry.cache.layout import PAGE_TOKENS

MOST_BLOCKS = WORKSPACE_BYTES // 8  # in a context; their ranks fill half of the workspace
_BLOCKS_AHEAD = 8


@dataclass(frozen=True)
class IndexShape:
    heads: int
    size: int
    block_tokens: int
    pairs: int
    interleaved: bool


class Choose(Paged):
    offset = integer()  # of the index keys in the layer's part of a page
    queries = strided(f32)
    new_keys = strided(f32)
    turns = address(f32)  # [position, 2, pairs]
    query_norm = address(f32)
    query_epsilon = real()
    key_norm = address(f32)
    key_epsilon = real()
    chosen = strided(i32)
    most_chosen = integer()

    def key(self, span: Span, position: Value, size: int) -> Pointer:
        page = self.cache + span.pages[position // PAGE_TOKENS].to(i64) * self.page_bytes
        return (page + self.offset).cast(f32) + position % PAGE_TOKENS * size


def cache_index_keys(k: Kernel, shape: IndexShape) -> None:
    """One item is one span."""
    stage = Choose(k.pointer())
    _, span = stage.head_and_span(k.integer())
    with k.loop(span.count) as offset:
        source = stage.new_keys[span.first + offset]
        copy(k, source, stage.key(span, span.position + offset, shape.size), shape.size)


def pool_blocks(k: Kernel, shape: IndexShape) -> None:
    """One item is one span, and pools the blocks that end in it."""
    stage, size, tokens = Choose(k.pointer()), shape.size, shape.block_tokens
    _, span = stage.head_and_span(k.integer())
    with k.loop(span.position // tokens, (span.position + span.count) // tokens) as block:
        first = block * tokens
        pooled = stage.key(span, first + (tokens - 1), size)
        for channel, lanes in vectors(k, size):
            total = k.variable(f32[lanes])
            with k.loop(first, first + tokens) as position:
                total.value += (stage.key(span, position, size) + channel).load(lanes)
            (pooled + channel).store(total.value / tokens)
        copy_normed(k, pooled, pooled, size, (stage.key_norm, stage.key_epsilon))
        rotate(k, pooled, stage.turns + first * (2 * shape.pairs), shape.pairs, shape.interleaved)


def choose_blocks(k: Kernel, shape: IndexShape) -> None:
    """One item is one span."""
    stage, item, space = Choose(k.pointer()), k.integer(), Workspace(k)
    _, span = stage.head_and_span(item)
    queries, ranks = space.take(f32, shape.heads * shape.size), space.take(i32, MOST_BLOCKS + k.isa.lanes)
    with k.loop(span.count) as offset:
        token, position = span.first + offset, span.position + offset
        chosen, whole = stage.chosen[token], (position + 1) // shape.block_tokens
        with k.when(whole <= stage.most_chosen), k.loop(whole) as block:
            chosen[block] = block.to(i32)
        with k.when(whole > stage.most_chosen):
            with k.loop(0, shape.heads * shape.size, shape.size) as head:
                source = stage.queries[token] + head
                copy_normed(k, source, queries + head, shape.size, (stage.query_norm, stage.query_epsilon))
                rotate(k, queries + head, stage.turns + position * (2 * shape.pairs), shape.pairs, shape.interleaved)
            _rank(k, stage, shape, span, queries, ranks, whole)
            _keep_best(k, ranks, whole, stage.most_chosen, chosen)
        chosen[minimum(whole, stage.most_chosen)] = whole.to(i32)


def _rank(
    k: Kernel, stage: Choose, shape: IndexShape, span: Span, queries: Pointer, ranks: Pointer, blocks: Value
) -> None:
    """Scores are never negative, so their bits are integers in the same order."""
    size, tokens = shape.size, shape.block_tokens
    with k.loop(blocks) as block:
        key, ahead = (
            stage.key(span, number * tokens + (tokens - 1), size)
            for number in (block, minimum(block + _BLOCKS_AHEAD, blocks - 1))
        )
        products = [k.variable(f32[k.isa.lanes]) for _ in range(shape.heads)]
        for channel, lanes in vectors(k, size):
            (ahead + channel).prefetch()
            piece = padded((key + channel).load(lanes), k.isa.lanes)
            for head, product in enumerate(products):
                product.value = fma(
                    padded((queries + head * size + channel).load(lanes), k.isa.lanes), piece, product.value
                )
        score = k.constant(f32, 0)
        for product in products:
            score += maximum(product.value.sum(), 0.0)  # NaN counts as 0
        ranks[block] = score.view(i32)


def _keep_best(k: Kernel, ranks: Pointer, blocks: Value, wanted: Value, chosen: Pointer) -> None:
    """Find the lowest rank that is kept, bit by bit, then list the blocks above it and the first that equal it."""
    lanes = k.isa.lanes
    (ranks + blocks).store(k.constant(i32[lanes], -1))

    def count_above(floor: Value) -> Value:
        counts = k.variable(i32[lanes])
        with k.loop(0, blocks, lanes) as block:
            counts.value += where((ranks + block).load(lanes) > floor, k.constant(i32, 1), 0)
        return counts.value.sum().to(i64)

    lowest = k.variable(i32)
    with k.loop(31) as step:
        trial = lowest.value | k.constant(i32, 1 << 30) >> step.to(i32)
        lowest.value = where(count_above(trial - 1) >= wanted, trial, lowest.value)
    ties, kept = k.variable(i64), k.variable(i64)
    spare = wanted - count_above(lowest.value)
    with k.loop(blocks) as block:
        tied = ranks[block].equals(lowest.value)
        ties.value += where(tied, 1, 0)
        chosen[kept.value] = block.to(i32)  # without a branch: the next block overwrites one that is not kept
        kept.value += where((ranks[block] > lowest.value) | tied & (ties.value <= spare), 1, 0)
