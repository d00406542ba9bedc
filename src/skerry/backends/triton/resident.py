"""Everything that stays on the device from step to step: a run of blocks' weights, their cache and their states."""

from dataclasses import replace
from itertools import pairwise

import torch
import triton.language as tl

from skerry.backends.triton.coverage import covered, matrices_of
from skerry.backends.triton.device import processors
from skerry.backends.triton.fallback import SharedCache, SharedStates, SharedWeights
from skerry.backends.triton.kernels.cache_codes import coding_of
from skerry.backends.triton.kernels.products import Projection
from skerry.backends.triton.kernels.rotation import Turn
from skerry.backends.triton.kernels.rows import Gain
from skerry.backends.triton.packing import can_pack, pack
from skerry.cache.layout import PAGE_TOKENS, KeysAndValues
from skerry.cache.state import RecurrentState
from skerry.layers.decoder import Block, Embedding, Head, find
from skerry.ops import Heads, Linear, Norm, Rotation, Routes
from skerry.ops.attention import LatentHeads
from skerry.weights import Weight


class Resident:
    def __init__(self, layers: tuple[object, ...], device: torch.device, slots: int = 0) -> None:
        self.device, self.processors = device, processors(device)
        self._floats: dict[Weight, torch.Tensor] = {}
        self._covered: dict[object, bool] = {}

        linears = find(layers, Linear)
        matrices = [embedding.table for embedding in find(layers, Embedding)]
        matrices += [matrix for record in (*linears, *find(layers, LatentHeads)) for matrix in matrices_of(record)]
        # The largest go first, while there is most room for the second copy that repacking needs.
        largest_first = sorted(dict.fromkeys(matrices), key=lambda weight: -weight.nbytes)
        self.packed = {weight: pack(weight, device) for weight in largest_first if can_pack(weight)}
        self.projections = {
            linear: Projection(self.packed[linear.weight], self.optional(linear.bias), float(linear.scale))
            for linear in linears
            if linear.weight in self.packed
        }
        self.turns = {rotation: self._turn(rotation) for rotation in find(layers, Rotation)}

        norms = [norm for block in find(layers, Block) for norm in (block.attention_norm, block.feedforward_norm)]
        norms += [head.norm for head in find(layers, Head)]
        self.next_norm = dict(pairwise(norm for norm in norms if covered(norm) and not norm.group))

        self.pages = 0
        self.page_bytes = PAGE_TOKENS * sum(layer.bytes_per_token for layer in find(layers, KeysAndValues))
        self.caches = {layer: self._no_pages(layer) for layer in find(layers, KeysAndValues) if covered(layer)}
        self.codings = {heads: coding_of(heads, device) for heads in find(layers, Heads)}
        self.states = {state: torch.zeros(slots, *state.shape, device=device) for state in find(layers, RecurrentState)}

        self.shared_weights = SharedWeights(device, self.packed)
        self.shared_cache = SharedCache(device, self.caches)
        self.shared_states = SharedStates(device, self.states)
        for weight in largest_first:
            if weight not in self.packed:  # before the cache's room is reckoned
                self.shared_weights.load(weight)

    def matrices(self) -> list[torch.Tensor]:
        """Every tensor that a matrix lies in."""
        arrays = (array for packed in self.packed.values() for array in packed if isinstance(array, torch.Tensor))
        return [*arrays, *self.shared_weights.tensors()]

    def covers(self, argument: object) -> bool:
        """Whether the kernels can take this argument of an operation."""
        if isinstance(argument, torch.Tensor | list):
            return True
        if isinstance(argument, Weight):
            return argument in self.packed
        if isinstance(argument, Routes | tuple):  # these hold tensors, which must not be kept
            return covered(argument, self.packed.__contains__)
        if (known := self._covered.get(argument)) is None:
            known = self._covered[argument] = covered(argument, self.packed.__contains__)
        return known

    def floats(self, weight: Weight) -> torch.Tensor:
        """A small weight, such as a norm's or a bias. It is loaded at its first use."""
        if weight not in self._floats:
            self._floats[weight] = torch.tensor(weight.floats(), device=self.device)
        return self._floats[weight]

    def optional(self, weight: Weight | None) -> torch.Tensor | None:
        return self.floats(weight) if weight else None

    def gain(self, norm: Norm | None) -> Gain | None:
        return Gain(self.floats(norm.weight), float(norm.epsilon)) if norm else None

    def expansion(self, weight: Weight) -> Projection:
        """One of latent attention's matrices. Its input is not the checkpoint's layer's, and so is not rounded."""
        packed = self.packed[weight]
        return Projection(packed._replace(layout=tl.constexpr(replace(packed.layout.value, rounding=""))), None, 1.0)

    def resize_cache(self, pages: int) -> None:
        """Goes layer by layer, so that only one layer's cache ever exists twice."""
        for layer, old in self.caches.items():
            self.caches[layer] = old.new_empty(pages, *old.shape[1:])
            self.caches[layer][: self.pages] = old[: self.pages]
        self.pages = pages

    def clear(self) -> None:
        held = self.packed, self.projections, self._floats, self.turns, self.codings, self.caches, self.states
        for tensors in (*held, self.shared_weights, self.shared_cache, self.shared_states):
            tensors.clear()

    def _no_pages(self, layer: KeysAndValues) -> torch.Tensor:
        if layer.codes:
            return torch.empty(0, layer.heads, layer.codes.page_words, dtype=torch.int16, device=self.device)
        return torch.empty(
            0, *layer.entry_shape[:2], PAGE_TOKENS, layer.head_size, dtype=torch.half, device=self.device
        )

    def _turn(self, rotation: Rotation) -> Turn:
        frequencies = torch.tensor(rotation.frequencies, dtype=torch.float32, device=self.device)
        pairs, interleaved = tl.constexpr(len(frequencies)), tl.constexpr(rotation.interleaved)
        return Turn(frequencies, float(rotation.magnitude), pairs, interleaved)
