"""One short sequence whose steps take every path of a plan."""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from skerry.cache.layout import PAGE_TOKENS, pages_for
from skerry.executor import Chunk, Executor
from skerry.planning.placement import Placement

_SHORT_PROMPT = 20
_DECODED = 5  # the first is recorded, and the others replay it
_COMPARED = 3  # of a prompt's last tokens: the fewest whose median passes over a tie between two experts


@dataclass(frozen=True)
class Trial:
    tokens: list[int]
    lengths: tuple[int, ...]  # of the steps: a long prompt, a short one, and single tokens
    states: np.ndarray | None = None  # that the tokens bring, where the plan does not start the model

    @classmethod
    def of(cls, placement: Placement, vocabulary: int) -> "Trial":
        """The long prompt fills a page and is streamed, or is a whole step, which a plan with no hand-off replays."""
        streamed = [split.threshold + 1 for split in placement.splits.values() if split.prompt_device]
        wanted = max([PAGE_TOKENS, *streamed]) if placement.splits else placement.step_tokens
        short, decoded = (min(count, placement.context // 4) for count in (_SHORT_PROMPT, _DECODED))
        long = min(wanted, placement.step_tokens, placement.context - short - decoded)
        lengths = tuple(filter(None, (long, short, *[1] * decoded)))
        return cls(np.random.default_rng(0).integers(vocabulary, size=sum(lengths)).tolist(), lengths)

    @property
    def ends(self) -> list[int]:
        return list(itertools.accumulate(self.lengths))

    @property
    def compared(self) -> dict[str, range]:
        """The positions that stand for each kind of step."""
        prompts = {
            f"a prompt of {length} tokens": range(end - min(length, _COMPARED), end)
            for length, end in zip(self.lengths, self.ends, strict=True)
            if length > 1
        }
        decoded = range(len(self.tokens) - self.lengths.count(1), len(self.tokens))
        return prompts | {"decoding": decoded} if decoded else prompts

    def run(self, executor: Executor) -> np.ndarray:
        """The logits of each step's last token, or its state where the plan does not end the model."""
        results = []
        for length, end in zip(self.lengths, self.ends, strict=True):
            chunks = [Chunk(self.tokens[end - length : end], end - length, range(pages_for(end)), 1)]
            given = () if self.states is None else (self.states[end - length : end],)
            results.append(executor.run(chunks, *given)[-1:].copy())
        return np.concatenate(results)

    def rehearse(self, executor: Executor) -> None:
        """With other tokens, so that `run` finds its steps recorded, and whatever it fails to overwrite is wrong."""
        Trial(self.tokens[::-1], self.lengths, None if self.states is None else -self.states).run(executor)

    def with_states(self, width: int) -> "Trial":
        return replace(self, states=np.random.default_rng(0).standard_normal((len(self.tokens), width), np.float32))
