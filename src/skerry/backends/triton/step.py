"""What the kernels know of a step. It lies in one device buffer, so a recorded step replays after a single copy."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from skerry.cache.layout import PAGE_TOKENS, pages_for
from skerry.executor import Chunk

CHUNK_FIELDS = 5  # its first token, its length, its start, its first entry in `pages`, and its slot
_ALIGNMENT = 4  # in int32s; Triton compiles a kernel afresh for a pointer that is not on a 16-byte boundary


@dataclass(frozen=True)
class Shape:
    """Steps of one shape launch the same kernels on the same grids."""

    tokens: int
    chunks: int
    longest: int
    outputs: int

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> "Shape":
        lengths = [len(chunk.tokens) for chunk in chunks]
        return cls(sum(lengths), len(chunks), max(lengths), sum(chunk.outputs for chunk in chunks))


class Step:
    def __init__(self, shape: Shape, context: int, device: torch.device) -> None:
        self.shape = shape
        sizes = [shape.tokens] * 3 + [shape.outputs, CHUNK_FIELDS * shape.chunks, shape.chunks * pages_for(context)]
        self._starts = np.cumsum([0] + [size + -size % _ALIGNMENT for size in sizes]).tolist()
        self._buffer = torch.empty(self._starts.pop(), dtype=torch.int32, device=device)
        arrays = [self._buffer[start : start + size] for start, size in zip(self._starts, sizes, strict=True)]
        self.tokens, self.positions = arrays[:2]
        self.places = arrays[2]  # of each token in the cache: page * PAGE_TOKENS + offset
        self.outputs = arrays[3]  # the tokens that need logits
        self.chunks = arrays[4]  # CHUNK_FIELDS for each
        self.pages = arrays[5]
        self.in_order = torch.arange(shape.tokens, dtype=torch.int32, device=device)

    def fill(self, chunks: Sequence[Chunk]) -> None:
        arrays: list[list[int]] = [[] for _ in self._starts]
        tokens, positions, places, outputs, table, pages = arrays
        for chunk in chunks:
            span = range(chunk.start, chunk.start + len(chunk.tokens))
            table += len(tokens), len(span), chunk.start, len(pages), chunk.slot
            tokens.extend(chunk.tokens)
            positions += span
            places += (chunk.pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in span)
            outputs += range(len(tokens) - chunk.outputs, len(tokens))
            pages.extend(chunk.pages[: pages_for(span.stop)])
        used = np.zeros(self._starts[-1] + len(pages), np.int32)
        for start, array in zip(self._starts, arrays, strict=True):
            used[start : start + len(array)] = array
        self._buffer[: len(used)].copy_(torch.from_numpy(used), non_blocking=True)
