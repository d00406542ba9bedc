"""What the attention kernels share: the step's spans of tokens, and where a head's keys and values lie.

In a page, each head has float16 keys as [channel, token], so that a vector of scores needs no horizontal sum, and
then values as [token, channel]. Keys that serve as values, or that are read a few at a time, are [token, channel] too,
and are transposed as they are read.
"""

from skerry.backends.cpu.vector import Kernel, Pointer, Record, Value, address, i32, i64, integer, u16, u32
from skerry.cache.layout import PAGE_TOKENS


class Span(Record):
    """A few consecutive tokens of one sequence."""

    first = integer()  # row in the step
    count = integer()
    position = integer()  # of the first
    pages = address(i32)  # the sequence's


class Paged(Record):
    spans = address()
    span_count = address(i64)
    cache = address()  # this layer's part of page 0
    page_bytes = integer()

    def head_and_span(self, index: Value) -> tuple[Value, Span]:
        """Heads vary slowest, so a thread tends to read the pages that it wrote."""
        count = self.span_count[0]
        return index // count, Span(self.spans)[index % count]

    def keys(self, page: Value, head: Value | int, head_size: int) -> Pointer:
        return (self.cache + page.to(i64) * self.page_bytes).cast(u16) + head * (2 * head_size * PAGE_TOKENS)

    def token(self, span: Span, position: Value, head: Value | int, head_size: int) -> Pointer:
        """One token's key, where keys are [token, channel]."""
        return self.keys(span.pages[position // PAGE_TOKENS], head, head_size) + position % PAGE_TOKENS * head_size


def values_after(keys: Pointer, head_size: int) -> Pointer:
    return keys + head_size * PAGE_TOKENS


def transpose(k: Kernel, source: Pointer, target: Pointer, tokens: Value, size: int) -> None:
    """A page's first tokens, from [token, channel] to [channel, token]. Channels move in pairs, a square at a time."""
    lanes = k.isa.lanes
    whole = size - size % (2 * lanes)
    with k.loop(0, whole, 2 * lanes) as channel, k.loop(0, tokens, lanes) as token:
        square = [(source + token * size + channel + row * size).cast(u32).load(lanes) for row in range(lanes)]
        for bit in (1 << shift for shift in range(lanes.bit_length() - 1)):
            low = [lanes + lane - bit if lane & bit else lane for lane in range(lanes)]
            for row in (row for row in range(lanes) if not row & bit):
                upper, lower = square[row], square[row + bit]
                square[row], square[row + bit] = upper.take(low, lower), upper.take([i + bit for i in low], lower)
        for row, pairs in enumerate(square):
            place = target + channel * PAGE_TOKENS + token + 2 * row * PAGE_TOKENS
            place.store(pairs.to(u16))
            (place + PAGE_TOKENS).store((pairs >> 16).to(u16))
    with k.loop(whole, size) as channel, k.loop(tokens) as token:
        target[channel * PAGE_TOKENS + token] = source[token * size + channel]
