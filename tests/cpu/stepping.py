"""Runs sequences through a layer in awkward steps."""

import numpy as np

from skerry.cache.layout import pages_for
from skerry.executor import Chunk

LENGTHS = (600, 70)
# Tokens of each sequence in each step: uneven chunks, across the edges of pages and sections.
_STEPS = [(1, 0), (62, 1), (3, 2), (187, 60), (7, 1), (1, 1), (250, 0), (1, 5), (1, 0), (87, 0)]


def in_steps(run, sequences, rng, steps=_STEPS, ids=None):
    """Each sequence's outputs from `run(*inputs, chunks=...)`, with the sequences together on scattered pages."""
    lengths = np.sum(steps, 0)
    ids, ends = ids or [[0] * length for length in lengths], np.cumsum(pages_for(lengths))
    pages, outputs = np.split(rng.permutation(ends[-1]), ends[:-1]), [[] for _ in sequences]
    for starts, counts in zip((np.cumsum(steps, 0) - steps).tolist(), steps, strict=True):
        live = [(i, slice(starts[i], starts[i] + count)) for i, count in enumerate(counts) if count]
        chunks = [Chunk(ids[i][rows], rows.start, pages[i][: pages_for(rows.stop)].tolist(), 0, i) for i, rows in live]
        inputs = [np.concatenate([sequences[i][part][rows] for i, rows in live]) for part in range(len(sequences[0]))]
        for output, rows in zip(outputs, np.split(run(*inputs, chunks=chunks), np.cumsum(counts)[:-1]), strict=True):
            output.append(rows)
    return [np.concatenate(output) for output in outputs]


def on_torch(forward):
    """`forward(ops, *inputs)` on the torch backend, called as a recorded one is."""
    import torch

    from skerry.backends.torch.cache import PagedCache
    from skerry.backends.torch.ops import TorchOps
    from skerry.backends.torch.states import States
    from skerry.backends.torch.weights import TorchWeights

    weights = TorchWeights()
    cache, states = PagedCache(weights.device), States(weights.device)

    def run(*inputs, chunks):
        return forward(TorchOps(weights, chunks, cache, states), *map(torch.from_numpy, inputs)).numpy()

    return run
