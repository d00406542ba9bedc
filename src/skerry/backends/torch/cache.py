"""Where attention finds its keys and values."""

from collections.abc import Sequence
from typing import Protocol

import torch

from skerry.backends.torch.codes import CodedPages, to_half
from skerry.cache.layout import PAGE_TOKENS, IndexKeys, KeysAndValues, pages_for
from skerry.executor import Chunk
from skerry.ops import Rotation

Stored = KeysAndValues | IndexKeys


class Cache(Protocol):
    def write(
        self, layer: Stored, chunks: Sequence[Chunk], entries: Sequence[torch.Tensor], rotation: Rotation
    ) -> None:
        """Store the entries of each chunk's tokens. `rotation` is the one that their keys have had."""

    def read(self, layer: Stored, chunks: Sequence[Chunk], rotation: Rotation) -> Sequence[torch.Tensor]:
        """For each chunk, the float32 entries of its sequence, from the first token to the chunk's last."""


class PagedCache:
    """Pages, each allocated when it is first used."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pages: dict[tuple[Stored, int], torch.Tensor] = {}

    def write(
        self, layer: Stored, chunks: Sequence[Chunk], entries: Sequence[torch.Tensor], rotation: Rotation
    ) -> None:
        coded = self._coded(layer, rotation)
        for chunk, new in zip(chunks, entries, strict=True):
            position, rest = chunk.start, new
            while len(rest):
                number, slot = divmod(position, PAGE_TOKENS)
                page, count = self.page(layer, chunk.pages[number]), min(len(rest), PAGE_TOKENS - slot)
                if coded:
                    if not slot:
                        coded.place_centre(page, number, self.page(layer, chunk.pages[max(number - 1, 0)]), rest[0])
                    coded.write(page, slot, rest[:count])
                else:
                    page[slot : slot + count] = rest[:count] if isinstance(layer, IndexKeys) else to_half(rest[:count])
                position, rest = position + count, rest[count:]

    def read(self, layer: Stored, chunks: Sequence[Chunk], rotation: Rotation) -> Sequence[torch.Tensor]:
        coded = self._coded(layer, rotation)

        def sequence(chunk: Chunk) -> torch.Tensor:
            end = chunk.start + len(chunk.tokens)
            pages = torch.stack([self.page(layer, page) for page in chunk.pages[: pages_for(end)]])
            return (coded.read(pages) if coded else pages).flatten(0, 1)[:end].float()

        return [sequence(chunk) for chunk in chunks]

    def clear(self) -> None:
        self._pages.clear()

    def page(self, layer: Stored, page: int) -> torch.Tensor:
        if (layer, page) not in self._pages:
            shape: tuple[int, ...]
            if isinstance(layer, IndexKeys):
                shape, dtype = (PAGE_TOKENS, layer.size), torch.float32
            elif layer.codes:
                shape, dtype = (layer.heads, layer.codes.page_words), torch.int16
            else:
                shape, dtype = (PAGE_TOKENS, *layer.entry_shape), torch.float16
            self._pages[layer, page] = torch.zeros(shape, dtype=dtype, device=self._device)
        return self._pages[layer, page]

    def _coded(self, layer: Stored, rotation: Rotation) -> CodedPages | None:
        return CodedPages(layer, rotation, self._device) if isinstance(layer, KeysAndValues) and layer.codes else None


class NoCache:
    """Hands a layer's entries straight to its attention, unrounded and with their gradients."""

    def __init__(self) -> None:
        self._entries: dict[type, Sequence[torch.Tensor]] = {}  # the latest of each kind

    def write(
        self, layer: Stored, chunks: Sequence[Chunk], entries: Sequence[torch.Tensor], rotation: Rotation
    ) -> None:
        if any(chunk.start for chunk in chunks):
            raise ValueError("without a cache, every chunk must start its sequence")
        self._entries[type(layer)] = entries

    def read(self, layer: Stored, chunks: Sequence[Chunk], rotation: Rotation) -> Sequence[torch.Tensor]:
        return self._entries[type(layer)]
