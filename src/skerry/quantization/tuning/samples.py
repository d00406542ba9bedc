"""The text that tuning learns from and is judged on, as it stands between two blocks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice

import torch
from torch import Tensor

from skerry.backends.torch.ops import TorchOps
from skerry.backends.torch.weights import TorchWeights
from skerry.executor import Chunk
from skerry.layers.decoder import Embedding

_STEP_TOKENS = 1024  # at the least


@dataclass(frozen=True)
class Sample:
    """A sequence and its float32 [tokens, state width] in each model. Both stay on the host."""

    tokens: Sequence[int]
    source: Tensor
    quantized: Tensor


def embedded(embedding: Embedding, sequences: Sequence[Sequence[int]]) -> list[Tensor]:
    weights = TorchWeights("cpu")
    return [embedding.forward(TorchOps(weights, [Chunk(tokens, 0, (), 0)])) for tokens in sequences]


def batches(samples: Iterable[Sample], tokens: int) -> Iterator[list[Sample]]:
    """Runs of samples of at most so many tokens, or of one sample."""
    batch: list[Sample] = []
    for sample in samples:
        if batch and _token_count([*batch, sample]) > tokens:
            yield batch
            batch = []
        batch.append(sample)
    if batch:
        yield batch


def step_batches(samples: Sequence[Sample], steps: int, seed: int) -> Iterator[list[Sample]]:
    """A batch for each step. Together they go through all of the samples about once, or more often if they are few."""
    generator, total = torch.Generator().manual_seed(seed), _token_count(samples)
    orders = (torch.randperm(len(samples), generator=generator).tolist() for _ in count())
    endless = (samples[index] for order in orders for index in order)
    return islice(batches(endless, max(total // steps, min(_STEP_TOKENS, total))), steps)


def _token_count(samples: Iterable[Sample]) -> int:
    return sum(len(sample.tokens) for sample in samples)
