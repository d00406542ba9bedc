"""Runs sequences through a layer in awkward steps."""

import numpy as np

from skerry.executor import Chunk

LENGTHS = (600, 70)
# Tokens of each sequence in each step: uneven chunks, across the edges of pages and sections.
_STEPS = [(1, 0), (62, 1), (3, 2), (187, 60), (7, 1), (1, 1), (250, 0), (1, 5), (1, 0), (87, 0)]


def in_steps(run, sequences, rng):
    """Each sequence's outputs from `run(*inputs, chunks=...)`, with both sequences together on scattered pages."""
    pages, starts, outputs = np.split(rng.permutation(40), 2), [0, 0], [[], []]
    for counts in _STEPS:
        live = [(i, slice(starts[i], starts[i] + count)) for i, count in enumerate(counts) if count]
        chunks = [Chunk([0] * counts[i], starts[i], pages[i].tolist(), 0) for i, _ in live]
        inputs = [np.concatenate([sequences[i][part][rows] for i, rows in live]) for part in range(len(sequences[0]))]
        for output, rows in zip(outputs, np.split(run(*inputs, chunks=chunks), counts[:1]), strict=True):
            output.append(rows)
        starts = [start + count for start, count in zip(starts, counts, strict=True)]
    return [np.concatenate(output) for output in outputs]


def on_torch(forward):
    """`forward(ops, *inputs)` on the torch backend, called as a recorded one is."""
    import torch

    from skerry.backends.torch.cache import PagedCache
    from skerry.backends.torch.ops import TorchOps
    from skerry.backends.torch.weights import TorchWeights

    weights = TorchWeights()
    cache = PagedCache(weights.device)
    return lambda *inputs, chunks: forward(TorchOps(weights, chunks, cache), *map(torch.from_numpy, inputs)).numpy()
