"""Runs a few operations on the CPU backend. It needs only NumPy, so that these tests also run under emulation."""

import itertools

import numpy as np

from skerry.backends.cpu.descriptor import Descriptor
from skerry.backends.cpu.packing import PackedWeights
from skerry.backends.cpu.paged_cache import PagedCache
from skerry.backends.cpu.recording import Recorder
from skerry.backends.cpu.team import Team
from skerry.checkpoints.checkpoint import StoredTensor
from skerry.executor import Chunk, Limits
from skerry.formats import F32
from skerry.weights import Weight

LIMITS = Limits(step_tokens=700, context=1024, pages=40, slots=4)


class Store:
    """Makes weights out of arrays, by way of files."""

    def __init__(self, folder):
        self._paths = (folder / f"{number}.bin" for number in itertools.count())

    def stored(self, format, data):
        path = next(self._paths)
        path.write_bytes(b"\0" + data.tobytes())  # at an odd offset
        shape = (*data.shape[:-1], data.shape[-1] // format.block_bytes * format.block)
        return Weight(path.stem, path.stem, "mlp", 0, shape, (StoredTensor(path.stem, format, shape, path, 1),))

    def floats(self, values):
        return self.stored(F32, np.ascontiguousarray(values, np.float32).view(np.uint8))


class Recorded:
    """`forward(ops, *inputs)`, recorded once. Call it with an array for each input."""

    def __init__(self, isa, forward, widths, heads=(), threads=2, span_tokens=5, limits=LIMITS):
        self._team, self._step = Team(isa, threads), Descriptor(limits, span_tokens, threads)
        self._weights, self._cache = PackedWeights(isa), PagedCache(heads, limits.pages, self._step)
        for layer in heads:
            self.pages(layer)[: LIMITS.pages] = 0xFF  # pages come back from other sequences holding anything
        recorder = Recorder(isa, self._step, self._weights, self._cache)
        self._inputs = [recorder.input(width) for width in widths]
        self._result = forward(recorder, *self._inputs)
        self._program, self._buffer = recorder.finish(self._result)
        self._weights.load(self._team)

    def pages(self, heads):
        """uint8 [pages, bytes] of the only layer."""
        slots = self._cache.slots(heads.cache)
        return slots["cache"].reshape(-1, slots["page_bytes"])[:, : heads.cache.page_bytes]

    def __call__(self, *arrays, chunks=None):
        chunks = chunks or [Chunk([0] * len(arrays[0]), 0, range(16), 0)]
        self._step.describe(chunks)
        for tensor, array in zip(self._inputs, arrays, strict=True):
            tensor.buffer.array(tensor.width)[:] = array
        self._program.run(self._team, sum(len(chunk.tokens) for chunk in chunks))
        return self._buffer.array(self._result.width).copy()


def assert_close(actual, expected, tolerance=1e-5):
    """Row by row, against the row's largest value."""
    assert actual.shape == expected.shape
    errors = np.abs(actual - expected).max(-1) / np.maximum(np.abs(expected).max(-1), 1e-30)
    assert errors.max() <= tolerance
