"""The text that tuning learns from and is judged on, as it stands between two blocks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from skerry.backends.torch.ops import TorchOps
from skerry.backends.torch.weights import TorchWeights
from skerry.executor import Chunk
from skerry.layers.decoder import Embedding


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
        if batch and token_count([*batch, sample]) > tokens:
            yield batch
            batch = []
        batch.append(sample)
    if batch:
        yield batch


def shuffled_forever(samples: Sequence[Sample], generator: torch.Generator) -> Iterator[Sample]:
    while True:
        yield from (samples[index] for index in torch.randperm(len(samples), generator=generator).tolist())


def token_count(samples: Iterable[Sample]) -> int:
    return sum(len(sample.tokens) for sample in samples)
