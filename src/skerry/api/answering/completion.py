"""An answer, piece by piece and whole."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

from skerry.engine import Engine, Generation, Logprobs
from skerry.engine.requests import FinishReason
from skerry.text import Detokenizer


class Piece(NamedTuple):
    text: str  # may be empty: for an end token, part of a character, or what could begin a stop string
    token: int
    finish_reason: FinishReason | None  # set on the last piece
    logprobs: Logprobs | None = None  # if they were asked for


@dataclass(frozen=True)
class Completion:
    text: str  # without the end token or stop string
    tokens: list[int]  # all that were generated, those included
    finish_reason: FinishReason
    prompt_tokens: int
    logprobs: list[Logprobs] = field(default_factory=list)  # of each token, if they were asked for
    cached_tokens: int = field(default=0, compare=False)  # of the prompt, which were not computed again

    @classmethod
    def of(cls, pieces: Sequence[Piece], prompt_tokens: int, cached_tokens: int = 0) -> "Completion":
        reason = pieces[-1].finish_reason if pieces else None
        text = "".join(piece.text for piece in pieces)
        logprobs = [piece.logprobs for piece in pieces if piece.logprobs]
        return cls(text, [piece.token for piece in pieces], reason or "length", prompt_tokens, logprobs, cached_tokens)


class Stream(Iterator[Piece]):
    """One piece for each token. Work starts at the first read, and ends when the stream is closed or dropped.

    One thread at a time reads it, and any may close it.
    """

    def __init__(self, engine: Engine, request: Generation, detokenizer: Detokenizer | None) -> None:
        self._engine, self.request, self._detokenizer = engine, request, detokenizer
        self.prompt_tokens = len(request.tokens)
        self.ended = request.finished
        self._started = False

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens came from the cache. Known from the first piece on."""
        return self.request.reused

    @property
    def stop_string(self) -> str | None:
        """The one that ended the answer, if any did."""
        return self._detokenizer.stop_string if self._detokenizer else None

    def start(self) -> None:
        if not self._started:
            self._started = True
            self._engine.submit(self.request)

    def __next__(self) -> Piece:
        if self.ended:
            raise StopIteration
        try:
            self.start()
            self._engine.wait((self.request,))
            if self.ended:  # closed by another thread
                raise StopIteration
            token, reason, logprobs = self.request.take()
            text = ""
            if detokenizer := self._detokenizer:
                text = "" if reason == "stop" else detokenizer.push(token)
                text += detokenizer.finish() if reason else ""
                reason = "stop" if detokenizer.stop_string else reason
        except BaseException:
            self.close()
            raise
        if reason:
            self.close()
        return Piece(text, token, reason, logprobs)

    def close(self) -> None:
        self.ended = True
        self.request.cancel()

    __del__ = close

    def complete(self) -> Completion:
        """Read to the end."""
        with closing(self):
            return Completion.of(list(self), self.prompt_tokens, self.cached_tokens)
