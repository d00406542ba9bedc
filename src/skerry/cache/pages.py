"""Which pages of the cache are free. Slots of recurrent state are handed out in the same way."""

import heapq
from collections.abc import Iterable


class PagePool:
    """Hands out the lowest free page. A page costs no memory until it is first used, so the cache stays compact."""

    def __init__(self, pages: int) -> None:
        self._pages = pages
        self._first_unused = 0
        self._returned: list[int] = []  # a heap

    @property
    def free(self) -> int:
        return len(self._returned) + self._pages - self._first_unused

    def take(self, count: int) -> list[int]:
        reused = [heapq.heappop(self._returned) for _ in range(min(count, len(self._returned)))]
        first = self._first_unused
        self._first_unused += count - len(reused)
        return [*reused, *range(first, self._first_unused)]

    def give_back(self, pages: Iterable[int]) -> None:
        for page in pages:
            heapq.heappush(self._returned, page)

    def free_all_except(self, held: Iterable[int]) -> None:
        self._returned = sorted(set(range(self._first_unused)).difference(held))
