"""The torch backend's view of what lies on the device, so that its operations need no second copy of anything."""

import math

import torch

from skerry.backends.torch.cache import PagedCache, Stored
from skerry.backends.torch.states import States
from skerry.backends.torch.weights import Index, TorchWeights
from skerry.backends.triton.kernels.decoding import embed
from skerry.backends.triton.packing import Packed
from skerry.cache.layout import KeysAndValues
from skerry.cache.state import RecurrentState
from skerry.executor import Chunk
from skerry.weights import Weight


class SharedWeights(TorchWeights):
    def __init__(self, device: torch.device, matrices: dict[Weight, Packed]) -> None:
        super().__init__(device)
        self._matrices = matrices

    def floats(self, weight: Weight, index: Index = ()) -> torch.Tensor:
        if weight not in self._matrices:
            return super().floats(weight, index)
        packed = self._matrices[weight]
        *experts, rows, columns = weight.shape
        stacked = torch.arange(math.prod(experts) * packed.layout.value.padded_rows, device=self.device)
        chosen = stacked.view(*experts, -1)[..., :rows][index]
        return embed(packed, chosen.flatten().int(), 1.0).view(*chosen.shape, columns)


class SharedCache(PagedCache):
    def __init__(self, device: torch.device, caches: dict[KeysAndValues, torch.Tensor]) -> None:
        super().__init__(device)
        self._caches = caches

    def page(self, layer: Stored, page: int) -> torch.Tensor:
        if isinstance(layer, KeysAndValues) and layer in self._caches:
            own = self._caches[layer][page]
            return own if layer.codes else own.permute(2, 0, 1, 3)
        return super().page(layer, page)


class SharedStates(States):
    def __init__(self, device: torch.device, slots: dict[RecurrentState, torch.Tensor]) -> None:
        super().__init__(device)
        self._slots = slots

    def read(self, state: RecurrentState, chunk: Chunk) -> torch.Tensor:
        return self._slots[state][chunk.slot].clone() if chunk.start else super().read(state, chunk)

    def write(self, state: RecurrentState, chunk: Chunk, values: torch.Tensor) -> None:
        self._slots[state][chunk.slot] = values
