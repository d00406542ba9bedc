"""What the two attention kernels share: the step's spans of tokens, and where a head's keys and values lie.

In a page, each head has float16 keys as [channel, token], so that a vector of scores needs no horizontal sum, and
then values as [token, channel].
"""

from skerry.backends.cpu.vector import Pointer, Record, Value, address, i32, i64, integer, u16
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

    def keys(self, page: Value, head: Value, head_size: int) -> Pointer:
        return (self.cache + page.to(i64) * self.page_bytes).cast(u16) + head * (2 * head_size * PAGE_TOKENS)


def values_after(keys: Pointer, head_size: int) -> Pointer:
    return keys + head_size * PAGE_TOKENS
