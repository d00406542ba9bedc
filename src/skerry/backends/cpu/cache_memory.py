"""The CPU's pages and slots, as bytes."""

from collections.abc import Callable, Sequence

import numpy as np

from skerry.backends.ngram_lookup import NgramLookup
from skerry.executor import SlotPositions


class CpuMemory:
    """`pages` is uint8 [pages, bytes], and each of `states` is uint8 [slots, bytes]."""

    def __init__(
        self,
        pages: np.ndarray,
        states: Sequence[np.ndarray],
        lookups: Sequence[NgramLookup],
        positions: SlotPositions,
        before_writing: Callable[[int], None],
    ) -> None:
        self._pages, self._states, self._lookups, self._positions = pages, states, lookups, positions
        self._before_writing = before_writing

    def read_page(self, page: int) -> np.ndarray:
        return np.asarray(self._pages[page])

    def write_page(self, page: int, contents: np.ndarray) -> None:
        self._before_writing(page)
        self._pages[page] = contents

    def read_slot(self, slot: int) -> np.ndarray:
        return np.concatenate([*(each[slot] for each in self._states), *(each.history(slot) for each in self._lookups)])

    def write_slot(self, slot: int, contents: np.ndarray, position: int) -> None:
        for states in self._states:
            states[slot], contents = np.split(contents, [states.shape[1]])
        for lookup in self._lookups:
            contents = lookup.restore(slot, contents)
        self._positions.restore(slot, position)

    def close(self) -> None:
        del self._pages, self._states
