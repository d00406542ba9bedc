"""A torch device's pages and slots, as bytes on the host."""

from collections.abc import Iterable

import numpy as np
import torch

from skerry.backends.torch.cache import PagedCache, Stored
from skerry.backends.torch.devices import working_on
from skerry.backends.torch.executor import SMALLER_CACHE, TorchExecutor
from skerry.backends.torch.states import States
from skerry.cache.layout import KeysAndValues
from skerry.cache.state import RecurrentState
from skerry.executor import Chunk
from skerry.layers.decoder import find
from skerry.ops import NgramTable


class TorchMemory:
    """`cache` and `states` are those that the executor's operations use."""

    def __init__(self, executor: TorchExecutor, cache: PagedCache, states: States) -> None:
        self._executor, self._cache, self._states = executor, cache, states
        blocks = executor.decoder.blocks[executor.blocks.start : executor.blocks.stop]
        layers = find(blocks, KeysAndValues)
        self._layers: list[Stored] = [*layers, *(layer.index for layer in layers if layer.index)]
        self._recurrent, self._tables = find(blocks, RecurrentState), find(blocks, NgramTable)

    def read_page(self, page: int) -> np.ndarray:
        return _joined(self._cache.page(layer, page) for layer in self._layers)

    def write_page(self, page: int, contents: np.ndarray) -> None:
        with working_on(self._executor.weights.device, "restoring a prompt's cache", SMALLER_CACHE):
            self._executor.step_ops([Chunk((0,), 0, (page,), 0)])  # a GPU's cache grows to hold a step's pages
            for layer in self._layers:
                target = self._cache.page(layer, page)
                own, contents = np.split(contents, [target.nbytes])
                target.copy_(torch.tensor(own).view(target.dtype).view(target.shape))

    def read_slot(self, slot: int) -> np.ndarray:
        states = _joined(self._states.read(state, _continuing(slot)) for state in self._recurrent)
        return np.concatenate([states, *(self._states.lookup(table).history(slot) for table in self._tables)])

    def write_slot(self, slot: int, contents: np.ndarray, position: int) -> None:
        for state in self._recurrent:
            own, contents = np.split(contents, [state.bytes_per_sequence])
            values = torch.tensor(own, device=self._executor.weights.device).view(torch.float32).view(state.shape)
            self._states.write(state, _continuing(slot), values)
        for table in self._tables:
            contents = self._states.lookup(table).restore(slot, contents)
        self._executor.restored(slot, position)


def _continuing(slot: int) -> Chunk:
    return Chunk((), 1, (), 0, slot)


def _joined(tensors: Iterable[torch.Tensor]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.uint8), *(each.numpy(force=True).ravel().view(np.uint8) for each in tensors)])
