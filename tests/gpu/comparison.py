"""What the GPU tests share: the device, the tolerances, and the two backends side by side."""

import numpy as np
import pytest
import torch

from skerry.backends.torch.cache import PagedCache
from skerry.backends.torch.ops import TorchOps
from skerry.backends.torch.weights import TorchWeights
from skerry.backends.triton.device import open_device
from skerry.backends.triton.ops import TritonOps
from skerry.backends.triton.resident import Resident
from skerry.backends.triton.step import Shape, Step
from skerry.executor import Chunk

DEVICE = open_device("cuda")
ON_GPU = DEVICE.type == "cuda"
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")

# Bounds on |result - reference| / |reference|, for every token's row.
FLOAT32 = 2e-5  # operations that stay in float32
FLOAT16 = 2e-3  # operations whose operands are rounded to float16
MODEL = 1e-2  # logits


def cases(everywhere, on_gpu):
    return [*everywhere, *(on_gpu if ON_GPU else ())]


def assert_close(result, reference, tolerance):
    result, reference = (torch.as_tensor(x).double().cpu() for x in (result, reference))
    assert result.shape == reference.shape
    errors = (result - reference).norm(dim=-1) / reference.norm(dim=-1).clamp(min=1e-30)
    assert (errors <= tolerance).all(), errors.max()


def assert_mostly_close(logits, reference):
    """Rounding may swap two experts that nearly tie, which moves a few tokens' logits by more than rounding."""
    errors = np.linalg.norm(logits - reference, axis=1) / np.linalg.norm(reference, axis=1)
    assert np.median(errors) < MODEL
    assert np.mean(logits.argmax(1) == reference.argmax(1)) > 0.95


def activations(tokens, width, seed=0):
    return torch.tensor(np.random.default_rng(seed).standard_normal((tokens, width), np.float32), device=DEVICE)


class Backends:
    """Triton's operations and the reference's on the same layers, each with a cache of its own."""

    def __init__(self, *layers, pages=0):
        self.weights, self.cache = TorchWeights(DEVICE), PagedCache(DEVICE)
        self.resident = Resident(layers, DEVICE)
        self.resident.resize_cache(pages)
        for cache in self.resident.caches.values():
            cache.fill_(np.nan)

    def both(self, function, chunks=None):
        chunks = chunks or [Chunk([0], 0, [0], 1)]
        step = Step(Shape.of(chunks), 1 << 18, DEVICE)
        step.fill(chunks)
        ours = function(TritonOps(self.weights, chunks, self.resident, step))
        return ours, function(TorchOps(self.weights, chunks, self.cache))
