"""Steps computed by the torch backend, over a paged cache."""

from collections.abc import Sequence

import numpy as np
import torch

from skerry.backends.torch.cache import PagedCache
from skerry.backends.torch.devices import working_on
from skerry.backends.torch.ops import TorchOps
from skerry.backends.torch.states import States
from skerry.backends.torch.weights import TorchWeights
from skerry.cache.state import RecurrentState
from skerry.executor import Chunk, Limits, SlotPositions, check_step
from skerry.layers.decoder import Decoder, find

SMALLER_CACHE = "Close other programs that use it, or set a smaller --context or --gpu-memory."


class TorchExecutor:
    def __init__(
        self, decoder: Decoder, limits: Limits, blocks: range | None = None, device: str | torch.device = "cpu"
    ) -> None:
        self.decoder = decoder
        self.limits = limits
        self.blocks = range(len(decoder.blocks)) if blocks is None else blocks
        if not (0 <= self.blocks.start <= self.blocks.stop <= len(decoder.blocks) and self.blocks.step == 1):
            raise ValueError(f"{blocks} is not a run of the model's {len(decoder.blocks)} blocks")
        self.weights = TorchWeights(device)
        self.cache = PagedCache(self.weights.device)
        self.states = States(self.weights.device)
        own = decoder.blocks[self.blocks.start : self.blocks.stop]
        self._slots = SlotPositions(limits, bool(find(own, RecurrentState)))

    def step_ops(self, chunks: Sequence[Chunk]) -> TorchOps:
        """A backend that overrides some operations returns its own subclass here."""
        return TorchOps(self.weights, chunks, self.cache, self.states)

    def run(self, chunks: Sequence[Chunk], state: np.ndarray | None = None) -> np.ndarray:
        check_step(chunks, self.limits, self.decoder.vocabulary)
        shape = (sum(len(chunk.tokens) for chunk in chunks), self.decoder.state_width) if self.blocks.start else None
        if (None if state is None else state.shape) != shape:
            raise ValueError(f"this step takes {f'a state of shape {shape}' if shape else 'no state'}")
        task = f"computing {sum(len(chunk.tokens) for chunk in chunks)} tokens"
        with torch.no_grad(), working_on(self.weights.device, task, SMALLER_CACHE), self._slots.advancing(chunks):
            x = None if state is None else torch.tensor(state, dtype=torch.float32, device=self.weights.device)
            return self.decoder.forward(self.step_ops(chunks), self.blocks, x).numpy(force=True)

    def restored(self, slot: int, position: int) -> None:
        """Note that a slot was given the state that follows `position` tokens."""
        self._slots.restore(slot, position)

    def fired_experts(self) -> list[np.ndarray]:
        return []

    def close(self) -> None:
        self.weights.clear()
        self.cache.clear()
        self.states.clear()
