"""Memory that is set aside for the cache and for steps costs nothing until it is used. Till then it holds experts."""

from collections.abc import Sequence

from skerry.backends.cpu.pool.pool import ExpertPool
from skerry.cache.layout import PAGE_TOKENS, pages_for
from skerry.executor import LOGITS_HELD, Chunk, Limits


class Loan:
    """Pages and rows are used from the lowest up, so the most that were ever used says what is still untouched."""

    def __init__(self, pool: ExpertPool, limits: Limits, page_bytes: int, buffer_bytes: int, logits_bytes: int) -> None:
        self._pool = pool
        # Each of these is for pages, a step's tokens, and its outputs.
        self._limits = (limits.pages, limits.step_tokens, limits.step_outputs)
        self._sizes = (page_bytes, buffer_bytes // limits.step_tokens, LOGITS_HELD * logits_bytes)
        self._used = (0, 0, 0)
        self._lend(self._used)

    def before_step(self, chunks: Sequence[Chunk]) -> None:
        written = (c.pages[c.start // PAGE_TOKENS : pages_for(c.start + len(c.tokens))] for c in chunks)
        page = max(map(max, written))
        self._use(page + 1, sum(len(chunk.tokens) for chunk in chunks), sum(chunk.outputs for chunk in chunks))

    def before_writing(self, page: int) -> None:
        self._use(page + 1, 0, 0)

    def _use(self, pages: int, tokens: int, outputs: int) -> None:
        used = max(self._used[0], pages), max(self._used[1], tokens), max(self._used[2], outputs)
        if used != self._used:
            self._lend(used)

    def _lend(self, used: tuple[int, int, int]) -> None:
        amounts = zip(self._limits, used, self._sizes, strict=True)
        self._pool.borrow(sum(max(limit - most, 0) * size for limit, most, size in amounts))
        self._used = used  # last, so that an interrupted repayment is made again
