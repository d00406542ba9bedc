"""What every operation knows of its step."""

from collections.abc import Sequence

import numpy as np

from skerry.backends.torch.cache import Cache, NoCache
from skerry.backends.torch.states import States
from skerry.backends.torch.weights import TorchWeights
from skerry.executor import Chunk


class Step:
    def __init__(
        self, weights: TorchWeights, chunks: Sequence[Chunk], cache: Cache | None = None, states: States | None = None
    ) -> None:
        self.weights = weights
        self.chunks = chunks
        self.cache = cache or NoCache()
        self.states = states or States(weights.device)
        self.device = weights.device
        self.lengths = [len(chunk.tokens) for chunk in chunks]
        self.positions = np.concatenate([chunk.start + np.arange(len(chunk.tokens)) for chunk in chunks])
