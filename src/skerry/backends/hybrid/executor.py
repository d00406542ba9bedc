"""A step through one executor for each stage of a placement, with the state passed on through the host."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np

from skerry.backends.hybrid.crew import Crew, pool_for
from skerry.backends.hybrid.memory import StagedMemory
from skerry.backends.hybrid.sharing import SharingBlock
from skerry.backends.starting import UsageKeeper, start_on
from skerry.backends.torch.devices import release_memory
from skerry.cache.layout import KeysAndValues
from skerry.cache.state import RecurrentState
from skerry.executor import CacheMemory, Chunk, Executor, Limits
from skerry.layers.decoder import Decoder, find
from skerry.layers.feedforward import RoutedExperts
from skerry.ops import Ops, T
from skerry.planning.placement import Placement


@dataclass(frozen=True)
class _Nothing:
    """Before the first block and after the last, so that the embedding or the head can be a stage by itself."""

    def forward(self, ops: Ops[T], x: T) -> T:
        return x


class HybridExecutor:
    """As it closes, `keep_usage` is told how many tokens chose each expert, in the blocks where the host saw that."""

    def __init__(
        self,
        decoder: Decoder,
        placement: Placement,
        limits: Limits,
        threads: int,
        keep_usage: UsageKeeper | None = None,
    ) -> None:
        self._stages: list[Executor] = []
        paged: list[CacheMemory] = []
        recurrent: list[CacheMemory] = []
        with ExitStack() as parts:
            parts.callback(release_memory)
            self._crew = Crew(decoder, placement, threads)
            parts.callback(self._crew.close)
            away = self._crew.away
            blocks = [SharingBlock.of(block, away[i]) if i in away else block for i, block in enumerate(decoder.blocks)]
            padded = replace(decoder, blocks=(_Nothing(), *blocks, _Nothing()))
            for stage in placement.stages:
                own = padded.blocks[stage.positions.start : stage.positions.stop]
                routed = find(own, RoutedExperts) if stage.device.backend == "cpu" else []
                pool = pool_for(placement, tuple(layer.experts for layer in routed)) if routed else None
                # Idle threads spin for a while, which would slow the experts' own. A look-up needs none.
                team = 1 if stage.positions == range(1) else threads
                executor, memory = start_on(
                    stage.device, padded, limits, stage.positions, team, pool, replays_prompts=not away
                )
                parts.callback(executor.close)
                self._stages.append(executor)
                paged += [memory] if find(own, KeysAndValues) else []
                recurrent += [memory] if find(own, RecurrentState) else []
            if keep_usage:
                parts.callback(lambda: keep_usage(self._crew.counts()))
            self._parts = parts.pop_all()
        self.limits = replace(limits, pages=min(stage.limits.pages for stage in self._stages))
        self.memory = StagedMemory(paged, recurrent)

    def run(self, chunks: Sequence[Chunk], state: np.ndarray | None = None) -> np.ndarray:
        tokens = sum(len(chunk.tokens) for chunk in chunks)
        self._crew.phase.prompt_tokens = tokens if tokens > len(chunks) else 0
        for stage in self._stages:
            state = stage.run(chunks, state)
        assert state is not None
        return state

    def fired_experts(self) -> list[np.ndarray]:
        return []

    def close(self) -> None:
        self._parts.close()
