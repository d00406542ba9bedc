"""One block's matrices as floats, with its experts shared out among the devices."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from skerry.backends.torch.weights import Index, TorchWeights
from skerry.formats import Format
from skerry.formats.codec import dequantize_with
from skerry.layers.decoder import Layer, find
from skerry.ops import Linear
from skerry.weights import Weight


def product_type(devices: Sequence[torch.device]) -> torch.dtype:
    """bfloat16 if every device multiplies it natively."""

    def native(device: torch.device) -> bool:
        if device.type == "cuda":
            return torch.cuda.get_device_capability(device) >= (8, 0)
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))

    return torch.bfloat16 if all(map(native, devices)) else torch.float32


class PlacedMatrices(TorchWeights):
    """The first device holds all but the other devices' experts. A weight that was not placed stays packed."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        super().__init__(devices[0])
        self._devices, self._dtype = devices, product_type(devices)
        self.shards: dict[Weight, list[Tensor]] = {}

    def allocate(self, weight: Weight) -> list[tuple[range, Tensor]]:
        """Room for the weight's floats: each shard, and which of the weight's matrices it is for."""
        dtype = torch.float32 if weight.role == "router" else self._dtype
        count = math.prod(weight.shape[:-2])
        devices = self._devices[: count if weight.role == "expert" else 1]
        bounds = [count * index // len(devices) for index in range(len(devices) + 1)]
        runs = [range(*pair) for pair in itertools.pairwise(bounds)]
        shapes = [(len(run), *weight.shape[1:]) for run in runs] if len(runs) > 1 else [weight.shape]
        self.shards[weight] = [torch.empty(s, dtype=dtype, device=d) for s, d in zip(shapes, devices, strict=True)]
        return list(zip(runs, self.shards[weight], strict=True))

    def place_rest(self, layer: Layer) -> None:
        """Decode each of the layer's linear weights that has no room yet."""
        for linear in find(layer, Linear):
            if linear.weight not in self.shards:
                self.place(linear.weight)

    def place(self, weight: Weight) -> None:
        for run, shard in self.allocate(weight):
            targets = shard.view(-1, *weight.shape[-2:])
            for target, (format, rows) in zip(targets, stored_matrices(weight, run), strict=True):
                target.copy_(dequantize_with(torch, format, torch.tensor(rows, device=shard.device)))

    def floats(self, weight: Weight, index: Index = ()) -> Tensor:
        return self.shards[weight][0][index].float() if weight in self.shards else super().floats(weight, index)


def stored_matrices(weight: Weight, run: range) -> Iterator[tuple[Format, np.ndarray]]:
    """The format and the stored rows of some of a weight's matrices."""
    for index in run:
        matrix = weight.member(index, weight.shape[-2:])
        yield matrix.format, matrix.rows(0, weight.shape[-2])
