"""What callers ask of the engine: tokens that continue a prompt, or the logits of every position."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence, Set
from typing import Generic, Literal, Protocol, TypeVar

import numpy as np

from skerry.cache.tree import Node
from skerry.engine.logprobs import Logprobs, logprobs
from skerry.engine.sampler import Draw, NotANumber, Sampler, not_a_number
from skerry.engine.speculation.lookup import Lookup
from skerry.errors import SkerryError
from skerry.executor import PageTable

Result = TypeVar("Result")
FinishReason = Literal["stop", "length"]


class Constraint(Protocol):
    """Limits what one answer may be. Whichever thread runs a step calls it. If it raises, only its request fails."""

    def mask(self) -> np.ndarray | None:
        """32-bit words in which bit `id % 32` of word `id // 32` allows an id to come next. None allows them all."""

    def advance(self, token: int) -> None:
        """Is told each token of the answer but the last, in order, before the next `mask`."""


class Request(ABC, Generic[Result]):
    """A sequence in the engine. Steps add to `results`, and its caller takes from there, maybe on another thread."""

    lookahead: int  # unread results at which it pauses, so that a forgotten stream does not slow the others

    def __init__(self, tokens: list[int], shares_prefix: bool = False) -> None:
        self.tokens, self.prompt_tokens = tokens, len(tokens)
        self.shares_prefix = shares_prefix  # whether it starts from the prefix tree, and adds to it
        self.engine_id = 0  # once it is submitted. A reference would keep a dropped model in memory
        self.watched = True  # whether someone sees each result as it comes
        self.results: deque[Result | SkerryError] = deque()
        self.finished = self.cancelled = self.poisoned = False
        self.running = False  # from its first step until it is preempted
        self.pages: list[int] = []  # replaced, never changed in place
        self._table = self.pages, PageTable()
        self.path: list[Node] = []  # of the leading pages, which belong to the tree
        self.slot: int | None = None  # of recurrent state
        self.cached = 0  # leading tokens whose keys and values are in `pages`, and which the state has seen
        self.reached = 0  # the most that `cached` has been
        self.landmarks: set[int] = set()  # positions at which it left the tree
        self.latest_snapshot: Node | None = None
        self.used_ns = 0  # when it started from the tree's root
        self.reused = 0  # tokens of the prompt that it found in the cache
        self.awaited = 0  # chunks whose logits are on their way, where several steps run at once
        self.answered = 0  # leading tokens whose logits are not needed, or no longer

    @property
    def page_table(self) -> PageTable:
        if self._table[0] is not self.pages:
            self._table = self.pages, PageTable(self.pages)
        return self._table[1]

    @abstractmethod
    def accept(self, logits: np.ndarray) -> None:
        """Take the logits of the tokens from `answered` on. The array is only lent."""

    def cancel(self) -> None:
        """Takes no lock, so a finalizer may call it. The next step starts by freeing the pages."""
        self.finished = self.cancelled = True

    def fail(self, error: SkerryError) -> None:
        self.finished, self.poisoned = True, isinstance(error, NotANumber)
        self.results.append(error)

    def take(self) -> Result:
        result = self.results.popleft()
        if isinstance(result, SkerryError):
            raise result
        return result


class Generation(Request[tuple[int, FinishReason | None, Logprobs | None]]):
    """Each result is a token, the reason if it is the last, and with `alternatives` its log probabilities."""

    lookahead = 4

    def __init__(
        self,
        prompt: list[int],
        sampler: Sampler,
        max_tokens: int,
        end_tokens: Set[int],
        shares_prefix: bool = True,
        constraint: Constraint | None = None,
        alternatives: int | None = None,
        speculates: bool = True,
    ) -> None:
        super().__init__(prompt, shares_prefix)
        self.answered = len(prompt) - 1
        self.finished = not max_tokens
        self._sampler, self.end_tokens = sampler, end_tokens
        self._constraint, self._alternatives = constraint, alternatives
        self._constrained: int | None = len(prompt)  # tokens that the constraint has seen; None while it takes one
        self._last_position = len(prompt) + max_tokens - 1
        self.speculates = speculates  # if the engine does
        self.lookup: Lookup | None = None

    @property
    def tokens_left(self) -> int:
        return self._last_position + 1 - len(self.tokens)

    def choices(self, logits: int, stride: int, rows: int) -> list[tuple[int, ...]]:
        """As `Sampler.choices`. A constraint's masks come one at a time, so it leaves none to make early."""
        return [] if self._constraint is not None else self._sampler.choices(self.tokens, logits, stride, rows)

    def draw(self) -> Draw | None:
        """None if the logits are needed here."""
        return self._sampler.draw(self.tokens) if self._constraint is None and self._alternatives is None else None

    def accept(self, logits: np.ndarray, draft: Sequence[int] = (), chosen: Sequence[int] = ()) -> None:
        """Each row after the first follows a token of `draft`, and counts only if that is the token that was chosen.

        `chosen` is what the `choices` of the first few rows gave.
        """
        for row in range(len(logits)):
            if row and (self.finished or self.tokens[-1] != draft[row - 1]):
                return
            self._add_token(logits[row], chosen[row] if row < len(chosen) else -1)

    def _add_token(self, logits: np.ndarray, token: int) -> None:
        position = len(self.tokens)
        if token < 0:  # not chosen yet, or it failed and this will say why
            mask = None if self._constraint is None else self._mask(self._constraint)
            token = self._sampler.choose(logits, self.tokens, mask)
        likelihood = None if self._alternatives is None else logprobs(logits, token, self._alternatives)
        reason: FinishReason | None = None
        if token in self.end_tokens:
            reason, self.finished = "stop", True
        elif position == self._last_position:
            reason, self.finished = "length", True
        # CPython raises KeyboardInterrupt only at calls and loops, so with one call, last, this is all or nothing.
        self.tokens += (token,)
        self.answered = position
        self.results.append((token, reason, likelihood))

    def _mask(self, constraint: Constraint) -> np.ndarray | None:
        if self._constrained is None:
            raise SkerryError("An interrupt left this answer's constraint halfway through a token. Ask again.")
        try:
            if self._constrained < len(self.tokens):
                self._constrained = None
                constraint.advance(self.tokens[-1])
                self._constrained = len(self.tokens)
            mask = constraint.mask()
        except SkerryError:
            raise
        except Exception as error:
            raise SkerryError(f"The constraint on the answer failed: {error!r}") from error
        if mask is None or (isinstance(mask, np.ndarray) and mask.dtype in (np.int32, np.uint32)):
            return mask
        raise SkerryError("A constraint's mask must be None or a NumPy array of 32-bit words, with a bit for each id.")


class Scoring(Request[np.ndarray]):
    """Each result is the logits of the next few positions."""

    lookahead = 1

    def accept(self, logits: np.ndarray) -> None:
        block = np.array(logits)
        if not np.isfinite(block.max(axis=1)).all():
            raise not_a_number()
        answered = self.answered + len(block)
        if answered == len(self.tokens):
            self.finished = True
        self.answered = answered
        self.results.append(block)
