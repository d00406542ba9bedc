"""The list of calls under construction, and the ways to get a tensor in the form that a kernel reads."""

from collections.abc import Container
from dataclasses import replace

import numpy as np

from skerry.backends.cpu.descriptor import Descriptor, RowSet
from skerry.backends.cpu.kernels.activations import Encoding, Floats
from skerry.backends.cpu.kernels.tiles import GROUP, round_up
from skerry.backends.cpu.packing import PackedWeights
from skerry.backends.cpu.paged_cache import PagedCache
from skerry.backends.cpu.pool import ExpertPool
from skerry.backends.cpu.program import Buffer, Call, Guard, HostCall, Program
from skerry.backends.cpu.recording.handles import RowPass, Tensor
from skerry.backends.cpu.vector import InstructionSet
from skerry.backends.ngram_lookup import NgramLookup
from skerry.ops import Feedforward


class Tape:
    def __init__(
        self,
        isa: InstructionSet,
        step: Descriptor,
        weights: PackedWeights,
        cache: PagedCache,
        pool: ExpertPool | None = None,
    ) -> None:
        self._isa, self._step, self._weights, self._cache, self._pool = isa, step, weights, cache, pool
        self._calls: list[Call | Guard | HostCall | RowPass] = []
        # For each layer with experts: how often each bundle of its rows chose each one.
        self.tallies: list[tuple[np.ndarray, RowSet]] = []
        self.for_outputs: Container[Feedforward] = ()  # those whose result is read only for the step's outputs
        self.states: list[np.ndarray] = []  # uint8 [slots, bytes] for each recurrent operation
        self.replays: list[Call] = []  # which bring the states up to the drafted tokens that were right
        self.lookups: list[tuple[NgramLookup, Buffer]] = []  # each fills its buffer before a step's native call

    def input(self, width: int) -> Tensor:
        """A tensor that Python fills before each step."""
        x = self._new(self._step.tokens, width)
        self._plain(x).keep()
        return x

    def finish(self, result: Tensor) -> tuple[Program, Buffer]:
        buffer = self._plain(result)
        buffer.keep()
        return Program([call.call(self._isa) if isinstance(call, RowPass) else call for call in self._calls]), buffer

    def _new(self, rows: RowSet, width: int, dtype: type[np.generic] = np.float32) -> Tensor:
        """Kernels write whole panels and tiles, so rows have room for the last."""
        return Tensor(rows, width, Buffer(rows, 4 * round_up(width, GROUP), dtype))

    def _reading(self, x: Tensor) -> RowPass:
        return RowPass(x.rows, x.width, self._plain(x), x.rows.in_order)

    def _record(self, row_pass: RowPass) -> RowPass:
        sums = row_pass.residual is not None or row_pass.mix_weights is not None
        recorded = replace(row_pass, sum=self._new(row_pass.rows, row_pass.width).buffer if sums else None, encoded={})
        self._calls.append(recorded)
        return recorded

    def _encoder(self, x: Tensor) -> RowPass:
        if x.encoder is None:
            x.encoder = self._record(x.deferred or self._reading(x))
            x.buffer = x.buffer or x.encoder.sum
        return x.encoder

    def _plain(self, x: Tensor) -> Buffer:
        return x.buffer or self._encoded(x, Floats())

    def _encoded(self, x: Tensor, encoding: Encoding) -> Buffer:
        return self._encoder(x).encode(encoding)
