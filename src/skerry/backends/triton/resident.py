"""Everything that stays on the device from step to step: a run of blocks' weights, and their cache."""

from itertools import pairwise

import torch
import triton.language as tl

from skerry.backends.triton.device import processors
from skerry.backends.triton.kernels.attention import Turn
from skerry.backends.triton.kernels.products import Projection
from skerry.backends.triton.kernels.rows import Gain
from skerry.backends.triton.packing import pack
from skerry.cache.layout import PAGE_TOKENS, KeysAndValues
from skerry.layers.decoder import Embedding, find
from skerry.ops import Heads, Linear, Norm, Rotation
from skerry.weights import Weight


class Resident:
    def __init__(self, layers: tuple[object, ...], device: torch.device) -> None:
        def floats(weight: Weight) -> torch.Tensor:
            return torch.tensor(weight.floats(), device=device)

        def projection(linear: Linear) -> Projection:
            bias = floats(linear.bias) if linear.bias else None
            return Projection(self.packed[linear.weight], bias, float(linear.scale))

        def turn(rotation: Rotation) -> Turn:
            frequencies = torch.tensor(rotation.frequencies, dtype=torch.float32, device=device)
            pairs, interleaved = tl.constexpr(len(frequencies)), tl.constexpr(rotation.interleaved)
            return Turn(frequencies, float(rotation.magnitude), pairs, interleaved)

        self.processors = processors(device)
        linears = find(layers, Linear)
        matrices = [embedding.table for embedding in find(layers, Embedding)] + [linear.weight for linear in linears]
        # The largest go first, while there is most room for the second copy that repacking needs.
        largest_first = sorted(dict.fromkeys(matrices), key=lambda weight: -weight.nbytes)
        self.packed = {weight: pack(weight, device) for weight in largest_first}
        self.projections = {linear: projection(linear) for linear in linears}
        self.gains = {norm: Gain(floats(norm.weight), float(norm.epsilon)) for norm in find(layers, Norm)}
        self.turns = {rotation: turn(rotation) for rotation in find(layers, Rotation)}

        of_heads = find(tuple(find(layers, Heads)), Norm)
        self.next_norm = dict(pairwise(norm for norm in self.gains if norm not in of_heads))

        self.pages = 0
        self.caches = {
            layer: torch.empty(0, 2, layer.heads, PAGE_TOKENS, layer.head_size, dtype=torch.float16, device=device)
            for layer in find(layers, KeysAndValues)
        }

    @property
    def page_bytes(self) -> int:
        return PAGE_TOKENS * sum(layer.bytes_per_token for layer in self.caches)

    def resize_cache(self, pages: int) -> None:
        """Goes layer by layer, so that only one layer's cache ever exists twice."""
        for layer, old in self.caches.items():
            self.caches[layer] = old.new_empty(pages, *old.shape[1:])
            self.caches[layer][: self.pages] = old[: self.pages]
        self.pages = pages

    def clear(self) -> None:
        for tensors in (self.packed, self.projections, self.gains, self.turns, self.caches):
            tensors.clear()
