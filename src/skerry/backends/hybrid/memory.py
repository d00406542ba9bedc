"""The pages and slots of several stages as one."""

from collections.abc import Sequence

import numpy as np

from skerry.executor import CacheMemory


class StagedMemory:
    """`paged` and `recurrent` are the stages that have a cache and those that have state."""

    def __init__(self, paged: Sequence[CacheMemory], recurrent: Sequence[CacheMemory]) -> None:
        self._paged, self._recurrent = paged, recurrent

    def read_page(self, page: int) -> np.ndarray:
        return _joined([memory.read_page(page) for memory in self._paged])

    def write_page(self, page: int, contents: np.ndarray) -> None:
        for memory, own in zip(self._paged, _parted(contents, len(self._paged)), strict=False):
            memory.write_page(page, own)

    def read_slot(self, slot: int) -> np.ndarray:
        return _joined([memory.read_slot(slot) for memory in self._recurrent])

    def write_slot(self, slot: int, contents: np.ndarray, position: int) -> None:
        for memory, own in zip(self._recurrent, _parted(contents, len(self._recurrent)), strict=False):
            memory.write_slot(slot, own, position)


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    """Their lengths, and then the parts."""
    return np.concatenate([np.array([len(part) for part in parts], np.int64).view(np.uint8), *parts])


def _parted(contents: np.ndarray, count: int) -> list[np.ndarray]:
    lengths = np.frombuffer(contents[: 8 * count].tobytes(), np.int64)
    return np.split(contents[8 * count :], lengths.cumsum())
