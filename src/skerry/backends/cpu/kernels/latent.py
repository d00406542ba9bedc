"""The steps around latent attention.

Its products have a matrix for each head. They run on the matmul stage with heads as the experts, over rows "by head":
all the step's tokens for head 0, then all for head 1.
"""

from skerry.backends.cpu.kernels.codes import CodeWriter
from skerry.backends.cpu.kernels.loops import copy, copy_normed, vectors
from skerry.backends.cpu.kernels.matmul import Group
from skerry.backends.cpu.kernels.pages import Paged
from skerry.backends.cpu.kernels.product import MAX_TOKENS
from skerry.backends.cpu.kernels.rotary import rotate
from skerry.backends.cpu.vector import Kernel, Pointer, Value, address, f32, i64, real, strided, to_half
from skerry.cache.codes import CodedHead
from skerry.cache.layout import PAGE_TOKENS


class ByHead(Paged):
    tokens = address(i64)
    by_token = strided(f32)
    by_head = strided(f32)

    def rows(self, token: Value, head: Value, period: int) -> tuple[Pointer, Pointer]:
        """A head's channels in a token's row, where heads lie `period` apart, and its row by head."""
        return self.by_token[token] + head * period, self.by_head[head * self.tokens[0] + token]


class Spread(ByHead):
    groups = address()
    group_count = address(i64)
    row_count = address(i64)


class CacheLatent(ByHead):
    compressed = strided(f32)
    turns = address(f32)  # [position, 2, pairs]
    page_turns = address(f32)
    norm = address(f32)
    epsilon = real()


def spread_heads(k: Kernel, heads: int, size: int, period: int) -> None:
    """One item is one token: the first `size` channels of each head get a row. The first item also groups the rows."""
    stage, token = Spread(k.pointer()), k.integer()
    with k.loop(heads) as head:
        copy(k, *stage.rows(token, head, period), size)
    with k.when(token.equals(0)):
        tokens = stage.tokens[0]
        pieces = (tokens + (MAX_TOKENS - 1)) // MAX_TOKENS
        stage.group_count[0], stage.row_count[0] = pieces * heads, tokens * heads
        with k.loop(pieces * heads) as index:
            first, stop = index * tokens // pieces, (index + 1) * tokens // pieces
            Group(stage.groups)[index].write(expert=index // pieces, first=first, count=stop - first)


def join_heads(k: Kernel, heads: int, size: int) -> None:
    """One item is one token."""
    stage, token = ByHead(k.pointer()), k.integer()
    with k.loop(heads) as head:
        target, source = stage.rows(token, head, size)
        copy(k, source, target, size)


def cache_latent(
    k: Kernel, heads: int, own: int, latent: int, shared: int, pairs: int, interleaved: bool, codes: CodedHead | None
) -> None:
    """One item is one span: cache its tokens, and put each query's shared channels after its absorbed ones."""
    stage = CacheLatent(k.pointer())
    _, span = stage.head_and_span(k.integer())
    key = k.scratch(f32, latent + shared)
    with k.loop(span.count) as offset:
        token, position = span.first + offset, span.position + offset
        turns = stage.turns + position * (2 * pairs)
        with k.loop(heads) as head:
            query, absorbed = stage.rows(token, head, own + shared)
            copy(k, query + own, absorbed + latent, shared)
            rotate(k, absorbed + latent, turns, pairs, interleaved)
        source = stage.compressed[token]
        copy_normed(k, source, key, latent, (stage.norm, stage.epsilon))
        copy(k, source + latent, key + latent, shared)
        rotate(k, key + latent, turns, pairs, interleaved)
        if codes:
            page = stage.head(span.pages[position // PAGE_TOKENS], 0, codes.page_words)
            writer = CodeWriter(k, codes, page, position % PAGE_TOKENS)
            writer.key(key + latent, stage.page_turns, pairs, interleaved, by_token=False)
            writer.value(key)
        else:
            stored = stage.token(span, position, 0, latent + shared)
            for channel, lanes in vectors(k, latent + shared):
                (stored + channel).store(to_half((key + channel).load(lanes)))
