"""The seam between the engine, which sees only ids, and whatever computes a step."""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, runtime_checkable

import numpy as np

from skerry.cache.layout import pages_for

STEP_OUTPUTS = 128
STEP_DRAFTS = 32  # drafted tokens, over all chunks
LOGITS_HELD = 3  # times a step's: the executor's own, the copy that a caller gets, and the one that it still has


class PageTable(tuple[int, ...]):
    """A sequence's pages. One that serves many steps is walked only once, so no step's Python grows with the depth."""

    @classmethod
    def of(cls, pages: Sequence[int]) -> "PageTable":
        return pages if isinstance(pages, cls) else cls(pages)

    @cached_property
    def bounds(self) -> tuple[int, int]:
        return min(self), max(self)

    @cached_property
    def int32(self) -> "array[int]":
        return array("i", self)


@dataclass(frozen=True, slots=True)
class Chunk:
    """One sequence's share of a step: part of a prompt, or a single token and maybe a draft of those after it."""

    tokens: Sequence[int]
    start: int  # the position of tokens[0]; everything before it is in the cache
    pages: Sequence[int]  # the sequence's pages in order, enough for start + len(tokens)
    outputs: int  # how many of the last tokens need logits
    slot: int = 0  # where the sequence keeps its recurrent state, if the model has any
    drafted: int = 0  # how many of the last tokens are guesses; only for an executor that `TakesDrafts`

    @property
    def draft(self) -> Sequence[int]:
        return self.tokens[len(self.tokens) - self.drafted :]


@dataclass(frozen=True)
class Limits:
    step_tokens: int  # over all chunks of a step
    context: int  # of one sequence
    pages: int  # in the cache
    slots: int = 0  # sequences that can hold recurrent state at once; 0 for a model that has none
    cached_pages: int = 0  # of the pages, how many may be kept for later prompts while no sequence uses them
    keeps_latest: bool = False  # whether the latest sequence to end is kept whole even beyond that
    snapshots: int = 0  # copies of a slot that may be kept for later prompts
    step_outputs: int = STEP_OUTPUTS  # rows of logits that the engine asks of a step


class Executor(Protocol):
    limits: Limits

    def run(self, chunks: Sequence[Chunk], state: np.ndarray | None = None) -> np.ndarray:
        """Compute a step and return float32 [outputs, vocabulary], which the next step may overwrite.

        An executor made for a range of blocks takes `state` unless the range starts the model, and returns the
        state of every token in place of logits unless the range ends it. Only one step runs at a time.

        With recurrent state, a chunk starts at 0 or exactly where its slot's last chunk ended, and after a step that
        raised, its sequences can only start again at 0.
        """

    def fired_experts(self) -> list[np.ndarray]:
        """For each layer with experts, how many tokens of the latest step went to each. Empty if it does not count.

        Any thread may ask at any time, and during a step gets some layers of the step before.
        """

    def close(self) -> None:
        """Give back threads and memory."""


@runtime_checkable
class TakesDrafts(Protocol):
    """An executor in which a token's logits do not depend on its chunk, and which can forget drafted tokens."""

    def keep_drafts(self, counts: Sequence[int]) -> None:
        """Follows each step with drafts: for each of its chunks, how many drafted tokens were right.

        Slots then stand as if the chunks had ended there. In pages, later steps write over the rest.
        """


class CacheMemory(Protocol):
    """An executor's pages and slots as flat uint8 arrays that mean nothing to anyone else. For use between steps."""

    def read_page(self, page: int) -> np.ndarray:
        """The array may be only lent."""

    def write_page(self, page: int, contents: np.ndarray) -> None: ...

    def read_slot(self, slot: int) -> np.ndarray:
        """A copy."""

    def write_slot(self, slot: int, contents: np.ndarray, position: int) -> None:
        """`contents` were read after `position` tokens, and the slot's next chunk may start there."""


def check_step(chunks: Sequence[Chunk], limits: Limits, vocabulary: int) -> None:
    """Kernels trust a step, so every executor passes it through here first. A failure is the caller's bug."""
    if not 0 < sum(len(chunk.tokens) for chunk in chunks) <= limits.step_tokens:
        raise ValueError(f"a step takes 1 to {limits.step_tokens} tokens")
    drafted = 0
    for chunk in chunks:
        end, pages = chunk.start + len(chunk.tokens), PageTable.of(chunk.pages)
        drafted += chunk.drafted
        if not 0 <= chunk.drafted < max(len(chunk.tokens), 1) or drafted > STEP_DRAFTS:
            raise ValueError(f"a draft follows a firm token, and a step takes at most {STEP_DRAFTS} drafted ones")
        if not (0 <= chunk.start < end <= limits.context and 0 <= chunk.outputs <= len(chunk.tokens)):
            raise ValueError(f"positions {chunk.start} to {end} with {chunk.outputs} outputs are no valid chunk")
        if min(chunk.tokens) < 0 or max(chunk.tokens) >= vocabulary:
            raise ValueError("a token id is outside the vocabulary")
        if len(pages) < pages_for(end) or pages.bounds[0] < 0 or pages.bounds[1] >= limits.pages:
            raise ValueError("a chunk's pages are too few or outside the cache")


class SlotPositions:
    """How many tokens each slot's state has seen. Unlike a page, a state cannot take a token twice or go back."""

    def __init__(self, limits: Limits, recurrent: bool) -> None:
        if recurrent and not limits.slots:
            raise ValueError("a model with recurrent state needs at least one slot")
        self._seen = [0] * limits.slots if recurrent else None

    def restore(self, slot: int, position: int) -> None:
        if self._seen is not None:
            self._seen[slot] = position

    @contextmanager
    def advancing(self, chunks: Sequence[Chunk]) -> Iterator[None]:
        """Goes round the computation of a step. A failure is the caller's bug."""
        if self._seen is None:
            yield
            return
        slots = {chunk.slot for chunk in chunks}
        if len(slots) < len(chunks) or min(slots) < 0 or max(slots) >= len(self._seen):
            raise ValueError("a chunk's slot is shared or outside the cache")
        for chunk in chunks:
            if chunk.start not in (0, self._seen[chunk.slot]):
                raise ValueError(f"a chunk at {chunk.start} does not continue its slot, at {self._seen[chunk.slot]}")
        for slot in slots:
            self._seen[slot] = 0
        yield
        for chunk in chunks:
            self._seen[chunk.slot] = chunk.start + len(chunk.tokens)
