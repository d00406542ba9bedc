"""What the GPU tests share: the device, the tolerances, and the two backends side by side."""

import numpy as np
import pytest
import torch

from skerry.backends.torch.cache import PagedCache
from skerry.backends.torch.ops import TorchOps
from skerry.backends.torch.states import States
from skerry.backends.torch.weights import TorchWeights
from skerry.backends.triton.device import open_device
from skerry.backends.triton.ops import TritonOps
from skerry.backends.triton.resident import Resident
from skerry.backends.triton.step import Shape, Step
from skerry.cache.layout import pages_for
from skerry.executor import Chunk
from tests.models.running import relative_errors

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
    errors = relative_errors(logits, reference)
    assert np.median(errors) < MODEL
    assert np.mean(logits.argmax(1) == reference.argmax(1)) > 0.95


def activations(tokens, width, seed=0):
    return torch.tensor(np.random.default_rng(seed).standard_normal((tokens, width), np.float32), device=DEVICE)


def ragged_steps(first=63):
    """Three sequences, over fewer than 160 scattered pages. `first` is the length that the interpreter starts with."""
    steps = [(2500, 63, 0), (700, 1, 130), (1, 1, 1), (1, 0, 0), (2, 5, 0)] if ON_GPU else [(first, 2, 0), (3, 1, 1)]
    pages = np.random.default_rng(0).permutation(3 * pages_for(sum(step[0] for step in steps))).reshape(3, -1).tolist()
    starts = np.zeros(3, int)
    for lengths in steps:
        yield [Chunk([0] * n, int(starts[i]), pages[i], 0, 2 - i) for i, n in enumerate(lengths) if n]
        starts += lengths


class Backends:
    """Triton's operations and the reference's on the same layers, each with a cache of its own."""

    def __init__(self, *layers, pages=0):
        self.weights, self.cache, self.states = TorchWeights(DEVICE), PagedCache(DEVICE), States(DEVICE)
        self.resident = Resident(layers, DEVICE, slots=3)
        self.resident.resize_cache(pages)
        for cache in (*self.resident.caches.values(), *self.resident.states.values()):
            cache.fill_(np.nan if cache.is_floating_point() else -1)  # as a scale or a centre, that is NaN too

    def both(self, function, chunks=None, through_torch=()):
        """Only the operations in `through_torch` may do without their kernels, and they must."""
        chunks = chunks or [Chunk([0], 0, [0], 1)]
        step = Step(Shape.of(chunks), 1 << 18, DEVICE)
        step.fill(chunks)
        ops = TritonOps(chunks, self.resident, step)
        ours = function(ops)
        assert ops.used_torch == set(through_torch)
        return ours, function(TorchOps(self.weights, chunks, self.cache, self.states))
