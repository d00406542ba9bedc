"""What the attention kernels share: the step's spans of tokens, and where a head's keys and values lie.

In a page, each head has float16 keys as [channel, token], so that a vector of scores needs no horizontal sum, and
then values as [token, channel]. Keys that serve as values, or that are read a few at a time, are [token, channel] too,
and are transposed as they are read.

Quantized pages are alike, with words of codes in place of channels, and with keys as [pair of words, token, 2].
"""

from skerry.backends.cpu.kernels.scheduling import Workspace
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

    def head(self, page: Value, head: Value | int, words: int) -> Pointer:
        """A head's part of a page, where each head has this many 16-bit words."""
        return (self.cache + page.to(i64) * self.page_bytes).cast(u16) + head * words

    def keys(self, page: Value, head: Value | int, head_size: int) -> Pointer:
        return self.head(page, head, 2 * head_size * PAGE_TOKENS)

    def token(self, span: Span, position: Value, head: Value | int, head_size: int) -> Pointer:
        """One token's float16 key, where keys are [token, channel]."""
        return self.keys(span.pages[position // PAGE_TOKENS], head, head_size) + position % PAGE_TOKENS * head_size


def values_after(keys: Pointer, head_size: int) -> Pointer:
    return keys + head_size * PAGE_TOKENS


def copy_words(k: Kernel, source: Pointer, target: Pointer, count: int) -> None:
    for word in range(0, count, 2 * k.isa.lanes):
        (target + word).store((source + word).load(min(2 * k.isa.lanes, count - word)))


def transposed(k: Kernel, space: Workspace, source: Pointer, tokens: Value, size: int, paired: bool = False) -> Pointer:
    """A page's first tokens, from [token, word] to [word, token] or [pair, token, 2], a square of pairs at a time."""
    lanes, target = k.isa.lanes, space.take(u16, size * PAGE_TOKENS)
    whole = size - size % (2 * lanes)
    with k.loop(0, whole, 2 * lanes) as channel, k.loop(0, tokens, lanes) as token:
        square = [(source + token * size + channel + row * size).cast(u32).load(lanes) for row in range(lanes)]
        for bit in (1 << shift for shift in range(lanes.bit_length() - 1)):
            low = [lanes + lane - bit if lane & bit else lane for lane in range(lanes)]
            for row in (row for row in range(lanes) if not row & bit):
                upper, lower = square[row], square[row + bit]
                square[row], square[row + bit] = upper.take(low, lower), upper.take([i + bit for i in low], lower)
        for row, pairs in enumerate(square):
            place = target + (channel + 2 * row) * PAGE_TOKENS
            if paired:
                (place.cast(u32) + token).store(pairs)
            else:
                (place + token).store(pairs.to(u16))
                (place + token + PAGE_TOKENS).store((pairs >> 16).to(u16))
    moved = 2 if paired else 1
    with k.loop(whole, size, moved) as channel, k.loop(tokens) as token:
        (target + channel * PAGE_TOKENS + token * moved).store((source + token * size + channel).load(moved))
    return target
