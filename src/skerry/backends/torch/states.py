"""Where recurrent operations keep their state between steps."""

import torch

from skerry.backends.ngram_lookup import NgramLookup
from skerry.cache.state import RecurrentState
from skerry.executor import Chunk
from skerry.ops import NgramTable


class States:
    """A slot's state is allocated when it is first written."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._held: dict[tuple[RecurrentState, int], torch.Tensor] = {}
        self._lookups: dict[NgramTable, NgramLookup] = {}

    def read(self, state: RecurrentState, chunk: Chunk) -> torch.Tensor:
        """As it was before the chunk's first token."""
        if not chunk.start:
            return torch.zeros(state.shape, device=self._device)
        if (state, chunk.slot) not in self._held:
            raise ValueError("without a state to continue, a chunk must start its sequence")
        return self._held[state, chunk.slot]

    def write(self, state: RecurrentState, chunk: Chunk, values: torch.Tensor) -> None:
        self._held[state, chunk.slot] = values.detach().clone()  # a view would keep the whole step alive

    def lookup(self, table: NgramTable) -> NgramLookup:
        if table not in self._lookups:
            self._lookups[table] = NgramLookup(table)
        return self._lookups[table]

    def clear(self) -> None:
        self._lookups.clear()
        self._held.clear()
