"""Runs a model on the CPU: record its forward once, pack its weights, then replay."""

from collections.abc import Sequence

import numpy as np

from skerry.backends.cpu.descriptor import Descriptor
from skerry.backends.cpu.packing import PackedWeights
from skerry.backends.cpu.paged_cache import PagedCache
from skerry.backends.cpu.recording import Recorder
from skerry.backends.cpu.team import Team
from skerry.backends.cpu.vector import InstructionSet, best_instruction_set
from skerry.errors import SkerryError
from skerry.executor import Chunk, Limits, check_step
from skerry.layers.decoder import Decoder, find
from skerry.machine import default_threads
from skerry.ops import Heads, Routing

_SPAN_ROWS = 48  # query rows that meet a page together; with their sums they about fill the nearest cache

# Kernels keep working space for these or unroll over them. Each is many times what any published model needs.
_MOST_EXPERTS = 4096
_MOST_ACTIVE_EXPERTS = 256
_MOST_HEAD_SIZE = 2048
_MOST_GROUP = 256


class CpuExecutor:
    def __init__(
        self,
        decoder: Decoder,
        limits: Limits,
        blocks: range | None = None,
        threads: int | None = None,
        isa: InstructionSet | None = None,
    ) -> None:
        self.limits, self.isa = limits, isa or best_instruction_set()
        self._vocabulary = decoder.vocabulary
        blocks = range(len(decoder.blocks)) if blocks is None else blocks
        own = decoder.blocks[blocks.start : blocks.stop]
        layers = find(own, Heads)
        group = max((heads.queries // heads.cache.heads for heads in layers), default=1)
        _check_sizes(layers, group, find(own, Routing))

        self._team = Team(self.isa, threads or default_threads())
        self._step = Descriptor(limits, max(_SPAN_ROWS // group, 1), self._team.threads)
        self._weights = PackedWeights(self.isa)
        recorder = Recorder(self.isa, self._step, self._weights, PagedCache(layers, limits.pages, self._step))
        self._state = recorder.input(decoder.state_width) if blocks.start else None
        result = decoder.forward(recorder, blocks, self._state)
        self._result_width = result.width
        self._program, self._result = recorder.finish(result)
        self._weights.load(self._team)

    def run(self, chunks: Sequence[Chunk], state: np.ndarray | None = None) -> np.ndarray:
        check_step(chunks, self.limits, self._vocabulary)
        self._step.describe(chunks)
        if self._state and self._state.buffer:
            rows = self._state.buffer.array(self._state.width)
            if state is None or state.shape != rows.shape:
                raise ValueError(f"this step takes a state of shape {rows.shape}")
            rows[:] = state
        self._program.run(self._team, int(self._step.tokens.count[0]))
        return self._result.array(self._result_width)

    def close(self) -> None:
        if self._team.close.alive:
            self._team.close()
            del self._program, self._weights, self._step, self._result, self._state


def _check_sizes(layers: list[Heads], group: int, routings: list[Routing]) -> None:
    for what, found, most in (
        ("experts in a layer", max((routing.experts for routing in routings), default=0), _MOST_EXPERTS),
        ("active experts", max((routing.active for routing in routings), default=0), _MOST_ACTIVE_EXPERTS),
        ("channels in a head", max((heads.cache.head_size for heads in layers), default=0), _MOST_HEAD_SIZE),
        ("query heads for each key head", group, _MOST_GROUP),
    ):
        if found > most:
            raise SkerryError(f"The model has {found} {what}, and the CPU kernels take at most {most}.")
