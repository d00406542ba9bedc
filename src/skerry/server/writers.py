"""What is common to spelling an answer in any API: its running account, and its log probabilities."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from skerry.api.answering.chat import ChatPiece, ChatStream
from skerry.api.answering.completion import Piece, Stream
from skerry.api.model import Model
from skerry.server.errors import Failure
from skerry.server.jobs import Job, Json

Event = Json | bytes  # the data of a server-sent event, named by its "type" if it has one; or a bare line

_FAINTEST = -9999.0  # what OpenAI gives for a probability of 0, since JSON has no infinity


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


@dataclass
class Answer:
    index: int
    stream: Stream | ChatStream
    tokens: list[int] = field(default_factory=list)
    reasoning_tokens: int = 0
    finish_reason: str | None = None

    @property
    def at_end_token(self) -> bool:
        return self.tokens[-1] in self.stream.request.end_tokens


class Writer(ABC):
    """Turns one request's pieces into events. If they are not streamed, `whole` then gives the answer as one body."""

    def follow(self, model: Model, job: Job, streams: Sequence[Stream | ChatStream]) -> None:
        self.model, self.job = model, job
        self.answers = [Answer(index, stream) for index, stream in enumerate(streams)]
        for answer in self.answers:
            if answer.stream.ended:  # it had no room for a token
                answer.finish_reason = "length"

    @property
    def finished(self) -> bool:
        return all(answer.finish_reason for answer in self.answers)

    def take(self, index: int, piece: Piece | ChatPiece) -> Iterable[Event]:
        answer = self.answers[index]
        if self.job.only_warms:
            answer.finish_reason = "length"
            return ()
        answer.tokens.append(piece.token)
        answer.reasoning_tokens += isinstance(piece, ChatPiece) and bool(piece.reasoning)
        answer.finish_reason = piece.finish_reason
        return self.events(answer, piece)

    @abstractmethod
    def opening(self) -> Iterable[Event]: ...

    @abstractmethod
    def events(self, answer: Answer, piece: Any) -> Iterable[Event]: ...

    @abstractmethod
    def heartbeat(self) -> Iterable[Event]: ...

    @abstractmethod
    def failure(self, failure: Failure) -> Iterable[Event]: ...

    @abstractmethod
    def closing(self) -> Iterable[Event]: ...

    @abstractmethod
    def whole(self) -> Json: ...

    def prompt_tokens(self) -> tuple[int, int]:
        """In all, and from the cache. A prompt counts once, however many answers it has."""
        firsts = [answer.stream for answer in self.answers[:: self.job.choices]]
        return sum(stream.prompt_tokens for stream in firsts), sum(stream.cached_tokens for stream in firsts)

    def logprobs(self, answer: Answer, piece: Piece | ChatPiece) -> list[Json]:
        """The piece's entry, as OpenAI writes it. An end token has none."""
        if piece.logprobs is None or answer.at_end_token:
            return []
        top = [self._logprob(token, value) for token, value in piece.logprobs.top]
        return [self._logprob(piece.token, piece.logprobs.chosen) | {"top_logprobs": top}]

    def _logprob(self, token: int, value: float) -> Json:
        spelling = self.model.tokenizer.spell(token)
        return {
            "token": spelling.decode(errors="backslashreplace"),
            "logprob": max(value, _FAINTEST),
            "bytes": [*spelling],
        }
