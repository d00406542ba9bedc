"""What callers ask of the engine: tokens that continue a prompt, or the logits of every position."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Set
from typing import Generic, Literal, TypeVar

import numpy as np

from skerry.engine.sampler import Sampler, not_a_number
from skerry.errors import SkerryError

Result = TypeVar("Result")
FinishReason = Literal["stop", "length"]


class Request(ABC, Generic[Result]):
    """A sequence in the engine. Steps add to `results`, and its caller takes from there, maybe on another thread."""

    lookahead: int  # unread results at which it pauses, so that a forgotten stream does not slow the others

    def __init__(self, tokens: list[int], continues_chat: bool = False) -> None:
        self.tokens = tokens
        self.continues_chat = continues_chat  # whether it may start from the pages of the last such request
        self.results: deque[Result | SkerryError] = deque()
        self.finished = self.cancelled = False
        self.pages: list[int] = []
        self.slot: int | None = None  # of recurrent state
        self.cached = 0  # leading tokens whose keys and values are in `pages`, and which the state has seen
        self.answered = 0  # leading tokens whose logits are not needed, or no longer

    @abstractmethod
    def accept(self, logits: np.ndarray) -> None:
        """Take the logits of the tokens from `answered` on. The array is only lent."""

    def cancel(self) -> None:
        """Takes no lock, so a finalizer may call it. The next step starts by freeing the pages."""
        self.finished = self.cancelled = True

    def fail(self, error: SkerryError) -> None:
        self.finished, self.continues_chat = True, False
        self.results.append(error)

    def take(self) -> Result:
        result = self.results.popleft()
        if isinstance(result, SkerryError):
            raise result
        return result


class Generation(Request[tuple[int, FinishReason | None]]):
    """Each result is a token, with the reason if it is the last."""

    lookahead = 4

    def __init__(
        self, prompt: list[int], sampler: Sampler, max_tokens: int, end_tokens: Set[int], continues_chat: bool = False
    ) -> None:
        super().__init__(prompt, continues_chat)
        self.answered = len(prompt) - 1
        self.finished = not max_tokens
        self._sampler, self._end_tokens = sampler, end_tokens
        self._last_position = len(prompt) + max_tokens - 1

    def accept(self, logits: np.ndarray) -> None:
        position = len(self.tokens)
        token = self._sampler.choose(logits[0], self.tokens)
        reason: FinishReason | None = None
        if token in self._end_tokens:
            reason, self.finished = "stop", True
        elif position == self._last_position:
            reason, self.finished = "length", True
        # CPython raises KeyboardInterrupt only at calls and loops, so with one call, last, this is all or nothing.
        self.tokens += (token,)
        self.answered = position
        self.results.append((token, reason))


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
