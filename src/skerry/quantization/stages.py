"""A model run a stage at a time over all of its input, so that only one stage's weights are ever in memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from skerry.backends.cpu.executor import CpuExecutor
from skerry.backends.cpu.recording import Recorder
from skerry.backends.cpu.recording.watching import ProductInput, WatchingRecorder
from skerry.cache.layout import pages_for
from skerry.engine.predictions import log_softmax
from skerry.executor import Chunk, Limits
from skerry.layers.decoder import Decoder, find
from skerry.layers.rebuilding import with_weights
from skerry.progress import progress_bar
from skerry.weights import Weight

STEP_TOKENS = 512
_STEP_SEQUENCES = 32  # each needs a page and a slot of its own
_LOGITS_BYTES = 24 << 20  # the probes hold 14 such side by side

Step = Sequence[Chunk]
Run = Callable[[Step, np.ndarray | None], np.ndarray]


@dataclass(frozen=True)
class Workers:
    """Who does a run's work, and whether it shows its progress."""

    pool: Executor
    threads: int
    progress: bool

    def stages_bar(self, title: str, decoder: Decoder) -> AbstractContextManager[Callable[[int], None]]:
        return progress_bar(title, len(stages_of(decoder)), self.progress)


@contextmanager
def working(threads: int, progress: bool) -> Iterator[Workers]:
    pool = ThreadPoolExecutor(threads, "skerry-quantize")
    with threadpool_limits(1, "blas"):  # sums then have one order, and the pool has the cores
        try:
            yield Workers(pool, threads, progress)
        finally:
            pool.shutdown(cancel_futures=True)


def steps_of(sequences: Sequence[Sequence[int]]) -> list[Step]:
    """Whole sequences, none longer than a step, in order."""
    steps: list[list[Chunk]] = []
    tokens = pages = 0
    for sequence in sequences:
        if not steps or tokens + len(sequence) > STEP_TOKENS or len(steps[-1]) == _STEP_SEQUENCES:
            steps.append([])
            tokens = pages = 0
        own = range(pages, pages + pages_for(len(sequence)))
        steps[-1].append(Chunk(sequence, 0, own, outputs=len(sequence), slot=len(steps[-1])))
        tokens, pages = tokens + len(sequence), own.stop
    return list(steps)


@dataclass(frozen=True)
class Stage:
    """The embedding (`index` 0), a block, or the head (the last)."""

    decoder: Decoder
    index: int

    @property
    def is_head(self) -> bool:
        return self.index > len(self.decoder.blocks)

    @property
    def name(self) -> str:
        return "the head" if self.is_head else f"layer {self.index - 1}" if self.index else "the embedding"

    @property
    def weights(self) -> list[Weight]:
        return find((self.decoder.embed, *self.decoder.blocks, self.decoder.head)[self.index], Weight)

    @contextmanager
    def running(
        self, others: Mapping[Weight, Weight], threads: int, watch: Callable[[ProductInput], None] | None = None
    ) -> Iterator[Run]:
        """Gives a function from a step and the state before this stage to the state after it, or to the logits."""
        decoder, blocks = self.decoder, range(0)
        if self.is_head:
            decoder, blocks = replace(decoder, blocks=decoder.blocks[:1]), range(1, 1)
        elif self.index:  # its neighbours are never run; they keep the embedding and the head out of the range
            decoder, blocks = replace(decoder, blocks=decoder.blocks[self.index - 1 : self.index] * 3), range(1, 2)
        limits = Limits(STEP_TOKENS, STEP_TOKENS, pages_for(STEP_TOKENS) + _STEP_SEQUENCES, _STEP_SEQUENCES)
        recorder = partial(WatchingRecorder, watch) if watch else Recorder
        with closing(CpuExecutor(with_weights(decoder, others), limits, blocks, threads, recording=recorder)) as runner:
            yield lambda step, state: runner.run(step, state).copy()


def stages_of(decoder: Decoder) -> list[Stage]:
    return [Stage(decoder, index) for index in range(len(decoder.blocks) + 2)]


def predictions(head: Run, state: np.ndarray, vocabulary: int) -> Iterator[np.ndarray]:
    """Each token's log probabilities. The head takes a few tokens at a time, since logits take much memory."""
    tokens = max(_LOGITS_BYTES // (4 * vocabulary), 1)
    for first in range(0, len(state), tokens):
        some = state[first : first + tokens]
        yield from map(log_softmax, head(steps_of([[0] * len(some)])[0], some))
