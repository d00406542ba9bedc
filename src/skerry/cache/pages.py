"""Which pages of the cache are free."""

import heapq
from collections.abc import Iterable


class PagePool:
    """Hands out the lowest free page. A page costs no memory until it is first used, so the cache stays compact."""

    def __init__(self, pages: int) -> None:
        self._pages = pages
        self._free = list(range(pages))  # a heap

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        return [heapq.heappop(self._free) for _ in range(count)]

    def give_back(self, pages: Iterable[int]) -> None:
        for page in pages:
            heapq.heappush(self._free, page)

    def free_all_except(self, held: Iterable[int]) -> None:
        self._free = sorted(set(range(self._pages)).difference(held))
