"""Where attention finds its keys and values."""

from collections.abc import Sequence
from typing import Protocol

import torch

from skerry.cache.layout import PAGE_TOKENS, IndexKeys, KeysAndValues, pages_for
from skerry.executor import Chunk

_LARGEST_HALF = torch.finfo(torch.float16).max

Stored = KeysAndValues | IndexKeys


class Cache(Protocol):
    def write(self, layer: Stored, chunks: Sequence[Chunk], entries: Sequence[torch.Tensor]) -> None:
        """Store the entries of each chunk's tokens."""

    def read(self, layer: Stored, chunks: Sequence[Chunk]) -> Sequence[torch.Tensor]:
        """For each chunk, the float32 entries of its sequence, from the first token to the chunk's last."""


class PagedCache:
    """Pages, each allocated when it is first used."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pages: dict[tuple[Stored, int], torch.Tensor] = {}

    def write(self, layer: Stored, chunks: Sequence[Chunk], entries: Sequence[torch.Tensor]) -> None:
        for chunk, new in zip(chunks, entries, strict=True):
            position, rest = (
                chunk.start,
                new if isinstance(layer, IndexKeys) else new.clamp(-_LARGEST_HALF, _LARGEST_HALF),
            )
            while len(rest):
                page, slot = divmod(position, PAGE_TOKENS)
                count = min(len(rest), PAGE_TOKENS - slot)
                self._page(layer, chunk.pages[page])[slot : slot + count] = rest[:count]
                position, rest = position + count, rest[count:]

    def read(self, layer: Stored, chunks: Sequence[Chunk]) -> Sequence[torch.Tensor]:
        def sequence(chunk: Chunk) -> torch.Tensor:
            end = chunk.start + len(chunk.tokens)
            return torch.cat([self._page(layer, page) for page in chunk.pages[: pages_for(end)]])[:end].float()

        return [sequence(chunk) for chunk in chunks]

    def clear(self) -> None:
        self._pages.clear()

    def _page(self, layer: Stored, page: int) -> torch.Tensor:
        if (layer, page) not in self._pages:
            shape, dtype = (
                ((layer.size,), torch.float32) if isinstance(layer, IndexKeys) else (layer.entry_shape, torch.float16)
            )
            self._pages[layer, page] = torch.zeros((PAGE_TOKENS, *shape), dtype=dtype, device=self._device)
        return self._pages[layer, page]


class NoCache:
    """Hands a layer's entries straight to its attention, unrounded and with their gradients."""

    def __init__(self) -> None:
        self._entries: dict[type, Sequence[torch.Tensor]] = {}  # the latest of each kind

    def write(self, layer: Stored, chunks: Sequence[Chunk], entries: Sequence[torch.Tensor]) -> None:
        if any(chunk.start for chunk in chunks):
            raise ValueError("without a cache, every chunk must start its sequence")
        self._entries[type(layer)] = entries

    def read(self, layer: Stored, chunks: Sequence[Chunk]) -> Sequence[torch.Tensor]:
        return self._entries[type(layer)]
