"""A model run a stage at a time over all of its input, so that only one stage's weights are ever in memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from skerry.backends.cpu.executor import CpuExecutor
from skerry.backends.cpu.recording import Recorder
from skerry.backends.cpu.recording.watching import ProductInput, WatchingRecorder
from skerry.cache.layout import pages_for
from skerry.executor import Chunk, Limits
from skerry.layers.decoder import Decoder, find
from skerry.layers.rebuilding import with_weights
from skerry.weights import Weight

STEP_TOKENS = 512
_STEP_SEQUENCES = 32  # each needs a page and a slot of its own

Step = Sequence[Chunk]
Run = Callable[[Step, np.ndarray | None], np.ndarray]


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


class Predictions:
    """A reference model's logits, to compare others with. A row at a time, which stays in the processor's cache."""

    def __init__(self, logits: np.ndarray) -> None:
        """Takes over the array."""
        self._probabilities, self._entropies = logits, np.empty(len(logits))
        for index, row in enumerate(logits):
            logarithms = log_probabilities(row)
            self._entropies[index] = -np.exp(logarithms, out=row) @ logarithms

    def divergences(self, logits: np.ndarray) -> np.ndarray:
        """KL(reference ‖ logits) for each row, in nats."""
        crossed = [-theirs @ log_probabilities(row) for theirs, row in zip(self._probabilities, logits, strict=True)]
        divergences: np.ndarray = np.maximum(crossed - self._entropies, 0)
        return divergences

    def agreements(self, logits: np.ndarray) -> np.ndarray:
        agreements: np.ndarray = self._probabilities.argmax(1) == logits.argmax(1)
        return agreements


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    shifted: np.ndarray = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted
