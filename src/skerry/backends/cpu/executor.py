"""Runs a model on the CPU: record its forward once, pack its weights, then replay."""

from collections.abc import Callable, Sequence

import numpy as np

from skerry.backends.cpu.cache_memory import CpuMemory
from skerry.backends.cpu.clock import StageClock, StageTotals
from skerry.backends.cpu.descriptor import Descriptor, span_tokens
from skerry.backends.cpu.packing import PackedWeights
from skerry.backends.cpu.paged_cache import PagedCache
from skerry.backends.cpu.pool import ExpertPool, Loan
from skerry.backends.cpu.program import Program
from skerry.backends.cpu.recording import Recorder
from skerry.backends.cpu.sizes import check_sizes
from skerry.backends.cpu.team import Team
from skerry.backends.cpu.vector import InstructionSet, best_instruction_set
from skerry.cache.state import RecurrentState
from skerry.executor import Chunk, Limits, SlotPositions, check_step
from skerry.layers.decoder import Block, Decoder, Layer, find
from skerry.layers.feedforward import RoutedExperts
from skerry.layers.streams import StreamBlock
from skerry.machine import default_threads
from skerry.ops import Feedforward, Heads


class CpuExecutor:
    def __init__(
        self,
        decoder: Decoder,
        limits: Limits,
        blocks: range | None = None,
        threads: int | None = None,
        isa: InstructionSet | None = None,
        pool_bytes: int | None = None,
        borrowing: bool = False,
        recording: Callable[..., Recorder] = Recorder,
    ) -> None:
        """With `pool_bytes`, routed experts stay in their files until a step needs them, and take at most that much.

        If `borrowing`, they also take what the cache and the steps' buffers have not yet used of their `limits`.
        """
        self.limits, self.isa = limits, isa or best_instruction_set()
        self._vocabulary = decoder.vocabulary
        blocks = range(len(decoder.blocks)) if blocks is None else blocks
        own = decoder.blocks[blocks.start : blocks.stop]
        layers = find(own, Heads)
        check_sizes(own)
        self._slots = SlotPositions(limits, bool(find(own, RecurrentState)))

        self.team = Team(self.isa, threads or default_threads())
        self._step = Descriptor(limits, span_tokens(layers), self.team.threads)
        self._weights = PackedWeights(self.isa)
        cache = PagedCache(layers, limits.pages, self._step)
        routed = find(own, RoutedExperts)
        self.pool = None
        if pool_bytes is not None and routed:
            self.pool = ExpertPool(routed, self._weights, pool_bytes, self.team.threads)
        recorder = recording(self.isa, self._step, self._weights, cache, self.pool)
        if blocks.stop == len(decoder.blocks):
            recorder.for_outputs = _final_feedforwards(own)
        self._state = recorder.input(decoder.state_width) if blocks.start else None
        result = decoder.forward(recorder, blocks, self._state)
        self._program, buffer = recorder.finish(result)
        self._result, self._result_rows = buffer.all_rows(result.width), buffer.rows.count.data
        self._replay = Program(recorder.replays) if recorder.replays else None
        self._latest: Sequence[Chunk] = ()
        self._lookups, self._tallies = recorder.lookups, recorder.tallies
        # A page starts with its first layer.
        pages = np.asarray(cache.slots(layers[0].cache)["cache"]) if layers else np.empty(0, np.uint8)
        lookups = [lookup for lookup, _ in self._lookups]
        pages = pages.reshape(limits.pages, len(pages) // limits.pages)
        self._weights.load(self.team)
        self._loan = None
        self._clock: StageClock | None = None
        if self.pool and borrowing:
            logits = 4 * result.width if blocks.stop == len(decoder.blocks) else 0
            self._loan = Loan(self.pool, limits, pages.shape[1], self._program.buffer_bytes, logits)
        before_writing = self._loan.before_writing if self._loan else lambda _: None
        self.memory = CpuMemory(pages, recorder.states, lookups, self._slots, before_writing)
        if self.pool:
            self.pool.open()

    def run(self, chunks: Sequence[Chunk], state: np.ndarray | None = None) -> np.ndarray:
        check_step(chunks, self.limits, self._vocabulary)
        self._step.describe(chunks)
        if self.pool:
            self.pool.settle()
        if self._loan:
            self._loan.before_step(chunks)
        if self._state and self._state.buffer:
            rows = self._state.buffer.array(self._state.width)
            if state is None or state.shape != rows.shape:
                raise ValueError(f"this step takes a state of shape {rows.shape}")
            rows[:] = state
        with self._slots.advancing(chunks):
            for lookup, buffer in self._lookups:
                found = lookup.rows(chunks)
                buffer.array(found.shape[1])[:] = found
            self._program.run(self.team, sum(len(chunk.tokens) for chunk in chunks))
        if self._replay:
            self._latest = chunks
            for chunk in chunks:
                if chunk.drafted:
                    self._slots.restore(chunk.slot, 0)  # until `keep_drafts`
        if self._clock:
            self._clock.count_step()
        return self._result[: self._result_rows[0]]

    def keep_drafts(self, counts: Sequence[int]) -> None:
        if self._replay:
            chunks, self._latest = self._latest, ()
            if not all(0 <= count <= chunk.drafted for chunk, count in zip(chunks, counts, strict=True)):
                raise ValueError("only drafted tokens can be kept")
            self._step.describe_kept(chunks, counts)
            self._replay.run(self.team, 1)
            for chunk, count in zip(chunks, counts, strict=True):
                firm = len(chunk.tokens) - chunk.drafted
                for lookup, _ in self._lookups:
                    lookup.extend(chunk.slot, chunk.tokens[firm : firm + count])
                self._slots.restore(chunk.slot, chunk.start + firm + count)

    def start_clock(self) -> StageClock:
        self._clock = self._program.start_clock()
        return self._clock

    def stop_clock(self) -> list[StageTotals]:
        totals, self._clock = self._clock.stop() if self._clock else [], None
        return totals

    def fired_experts(self) -> list[np.ndarray]:
        return [tallies[: rows.bundle_count[0]].sum(0, np.int64) for tallies, rows in self._tallies]

    def close(self) -> None:
        if self.team.close.alive:
            self.team.close()
            self.memory.close()
            if self.pool:
                self.pool.close()
            del self._program, self._replay, self._weights, self._step, self._result, self._state, self._lookups


def _final_feedforwards(blocks: tuple[Layer, ...]) -> set[Feedforward]:
    """Those after which no token looks at another. Any other kind of block, such as a dumped one, may show all rows."""
    if not blocks or not isinstance(blocks[-1], Block | StreamBlock):
        return set()
    return set(find(blocks[-1], Feedforward)) - set(find(blocks[:-1], Feedforward))
