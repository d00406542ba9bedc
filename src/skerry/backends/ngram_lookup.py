"""Reads a step's rows of an n-gram table from its files. It runs on the host, for every backend."""

from collections.abc import Sequence

import numpy as np

from skerry.executor import Chunk
from skerry.formats import dequantize
from skerry.ops import NgramTable
from skerry.weights import gathered, row_count


class NgramLookup:
    """Remembers each slot's latest tokens, so every step goes through `rows` once, after its slots are checked."""

    def __init__(self, table: NgramTable) -> None:
        self._table = table
        self._multipliers, self._offsets = np.array(table.multipliers, np.int64), np.array(table.offsets, np.int64)
        self._sizes = np.array(table.sizes, np.int64).reshape(len(table.multipliers) - 1, -1)
        self._part_starts = np.cumsum([0, *map(row_count, table.weight.parts)])
        self._latest: dict[int, list[int]] = {}

    def rows(self, chunks: Sequence[Chunk]) -> np.ndarray:
        """float32 [tokens, table.width]"""
        wanted, places = np.unique(self._picks(self._windows(chunks)).ravel(), return_inverse=True)
        bounds, parts = np.searchsorted(wanted, self._part_starts), self._table.weight.parts
        values = [
            dequantize(parts[i].format, gathered(parts[i], wanted[bounds[i] : bounds[i + 1]] - self._part_starts[i]))
            for i in np.flatnonzero(np.diff(bounds)).tolist()
        ]
        rows: np.ndarray = np.concatenate(values)[places]
        return rows.reshape(-1, self._table.width)

    def extend(self, slot: int, tokens: Sequence[int]) -> None:
        """`rows` does not remember a draft. These are its tokens that were right."""
        self._latest[slot] = [*self._latest[slot], *tokens][len(tokens) :]

    def history(self, slot: int) -> np.ndarray:
        """What the slot remembers, as bytes."""
        return np.array(self._latest[slot], np.int32).view(np.uint8)

    def restore(self, slot: int, contents: np.ndarray) -> np.ndarray:
        """Take a `history` from the front of `contents`, and return the rest."""
        size = 4 * (len(self._multipliers) - 1)
        self._latest[slot] = contents[:size].view(np.int32).tolist()
        return contents[size:]

    def _windows(self, chunks: Sequence[Chunk]) -> np.ndarray:
        """int64 [tokens, longest n-gram]: each token, then those before it."""
        reach, end = len(self._multipliers) - 1, self._table.end_of_text
        tokens: list[int] = []
        own: list[int] = []
        for chunk in chunks:
            if chunk.start and chunk.slot not in self._latest:
                raise ValueError("without a state to continue, a chunk must start its sequence")
            tokens += [*(self._latest[chunk.slot] if chunk.start else [end] * reach), *chunk.tokens]
            own += range(len(tokens) - len(chunk.tokens), len(tokens))
            self._latest[chunk.slot] = tokens[len(tokens) - chunk.drafted - reach : len(tokens) - chunk.drafted]
        windows: np.ndarray = np.array(tokens, np.int64)[np.array(own)[:, None] - np.arange(reach + 1)]
        earlier = windows[:, 1:]
        earlier[np.logical_or.accumulate(earlier == end, axis=1)] = end
        return windows

    def _picks(self, windows: np.ndarray) -> np.ndarray:
        hashes = np.bitwise_xor.accumulate(windows * self._multipliers, axis=1)[:, 1:]
        picks: np.ndarray = (hashes[:, :, None] % self._sizes).reshape(len(windows), -1) + self._offsets
        return picks
