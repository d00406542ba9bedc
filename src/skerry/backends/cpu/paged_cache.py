"""The memory behind the cache's pages, and attention's working space."""

from collections.abc import Sequence

from skerry.backends.cpu.descriptor import Descriptor
from skerry.backends.cpu.kernels.scheduling import LINE_WORDS
from skerry.backends.cpu.kernels.softmax import state_floats
from skerry.backends.cpu.kernels.tiles import round_up
from skerry.backends.cpu.program import Argument
from skerry.cache.layout import KeysAndValues
from skerry.machine import reserve
from skerry.ops import Heads

_STAGGER = 16 << 10  # pages lie an odd number of these apart, or one head's pages would share a few cache sets


def page_bytes(layers: Sequence[Heads]) -> int:
    size = sum(cache.page_bytes for cache in {heads.cache for heads in layers})
    return round_up(size, _STAGGER) | _STAGGER


class PagedCache:
    """A page holds all its layers side by side, so memory is committed page by page as tokens arrive."""

    def __init__(self, layers: Sequence[Heads], pages: int, step: Descriptor) -> None:
        self._step, self._offsets, size = step, {}, 0
        for cache in dict.fromkeys(heads.cache for heads in layers):
            self._offsets[cache] = size
            size += cache.page_bytes
        self._page_bytes = page_bytes(layers)
        self._memory = reserve(pages * self._page_bytes, huge_pages=True)
        floats = max(
            (state_floats(step.span_tokens * heads.queries, heads.cache.value_size) for heads in layers), default=0
        )
        self.partials = reserve(4 * floats * step.most_shared_spans * step.most_sections)
        rows = step.span_tokens * max((heads.queries for heads in layers), default=0)
        self.arrivals = reserve(8 * LINE_WORDS * rows * step.most_shared_spans)

    def slots(self, cache: KeysAndValues) -> dict[str, Argument]:
        """The slots of a `Paged` record."""
        return {
            "spans": self._step.spans,
            "span_count": self._step.span_count,
            "cache": self._memory[self._offsets[cache] :],
            "page_bytes": self._page_bytes,
        }
