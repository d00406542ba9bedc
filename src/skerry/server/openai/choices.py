"""Answers as /v1/chat/completions and /v1/completions spell them."""

import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, ClassVar

from skerry.api.answering.chat import ChatPiece
from skerry.api.answering.completion import Piece
from skerry.server.conversations import function_call
from skerry.server.errors import Failure
from skerry.server.jobs import Json
from skerry.server.writers import Answer, Event, Writer, new_id
from skerry.text.chat.deltas import join_calls


class ChoicesWriter(Writer):
    id_prefix: ClassVar[str]
    chunk_object: ClassVar[str]
    whole_object: ClassVar[str]

    def __init__(self, model_name: str, streamed: bool, final_usage: bool, running_usage: bool) -> None:
        self._head = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": model_name}
        self._streamed, self._final_usage, self._running_usage = streamed, final_usage, running_usage
        self._pieces: defaultdict[int, list[Any]] = defaultdict(list)
        self._entries: defaultdict[int, list[Json]] = defaultdict(list)  # of log probabilities

    @abstractmethod
    def _delta(self, piece: Any | None) -> Json:
        """A chunk's share of the answer."""

    @abstractmethod
    def _sum(self, pieces: list[Any]) -> Json: ...

    @abstractmethod
    def _spell_logprobs(self, entries: list[Json]) -> Json: ...

    def opening(self) -> Iterator[Event]:
        yield from ()

    def events(self, answer: Answer, piece: Piece | ChatPiece) -> Iterator[Event]:
        entries, delta = self.logprobs(answer, piece), self._delta(piece)
        if not self._streamed:  # a stream keeps nothing, since log probabilities take kilobytes for each token
            self._pieces[answer.index].append(piece)
            self._entries[answer.index] += entries
        elif entries or answer.finish_reason or any(delta.values()):
            yield self._chunk([self._choice(answer, delta, entries)])

    def heartbeat(self) -> Iterator[Event]:
        yield b": heartbeat"

    def failure(self, failure: Failure) -> Iterator[Event]:
        yield failure.for_openai()

    def closing(self) -> Iterator[Event]:
        for answer in self.answers:
            if not answer.tokens:  # so no chunk has had its finish_reason
                yield self._chunk([self._choice(answer, self._delta(None), [])])
        if self._final_usage:
            yield self._chunk([]) | {"usage": self._usage()}
        yield b"data: [DONE]"

    def whole(self) -> Json:
        choices = [self._choice(a, self._sum(self._pieces[a.index]), self._entries[a.index]) for a in self.answers]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    def _choice(self, answer: Answer, content: Json, entries: list[Json]) -> Json:
        logprobs = None if self.job.options.get("logprobs") is None else self._spell_logprobs(entries)
        return {"index": answer.index, **content, "logprobs": logprobs, "finish_reason": answer.finish_reason}

    def _chunk(self, choices: list[Json]) -> Json:
        chunk = {**self._head, "object": self.chunk_object, "choices": choices}
        if self._final_usage:
            chunk["usage"] = self._usage() if self._running_usage else None
        return chunk

    def _usage(self) -> Json:
        (prompt, cached), written = self.prompt_tokens(), sum(len(answer.tokens) for answer in self.answers)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": sum(answer.reasoning_tokens for answer in self.answers)},
        }


class ChatWriter(ChoicesWriter):
    id_prefix, chunk_object, whole_object = "chatcmpl-", "chat.completion.chunk", "chat.completion"

    def opening(self) -> Iterator[Event]:
        for answer in self.answers:
            delta = {"role": "assistant", "content": ""}
            yield self._chunk([{"index": answer.index, "delta": delta, "logprobs": None, "finish_reason": None}])

    def _delta(self, piece: ChatPiece | None) -> Json:
        if piece is None:
            return {"delta": {}}
        calls = [
            {"index": call.index} | function_call(call.id, call.name, call.arguments)
            if call.id
            else {"index": call.index, "function": {"arguments": call.arguments}}
            for call in piece.tool_calls
        ]
        delta = {"reasoning_content": piece.reasoning, "content": piece.text, "tool_calls": calls}
        return {"delta": {key: value for key, value in delta.items() if value}}

    def _sum(self, pieces: list[ChatPiece]) -> Json:
        text, calls = "".join(p.text for p in pieces), join_calls(call for p in pieces for call in p.tool_calls)
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if reasoning := "".join(piece.reasoning for piece in pieces):
            message["reasoning_content"] = reasoning
        if calls:
            message |= {"content": text or None, "tool_calls": [function_call(*call) for call in calls]}
        return {"message": message}

    def _spell_logprobs(self, entries: list[Json]) -> Json:
        return {"content": entries, "refusal": None}


class CompletionWriter(ChoicesWriter):
    id_prefix, chunk_object, whole_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, model_name: str, streamed: bool, final_usage: bool, running_usage: bool) -> None:
        super().__init__(model_name, streamed, final_usage, running_usage)
        self._characters: defaultdict[int, int] = defaultdict(int)

    def logprobs(self, answer: Answer, piece: Piece | ChatPiece) -> list[Json]:
        entries: list[Json] = [
            entry | {"offset": self._characters[answer.index]} for entry in super().logprobs(answer, piece)
        ]
        # Each character has one byte that is no continuation byte.
        self._characters[answer.index] += sum(byte >> 6 != 2 for entry in entries for byte in entry["bytes"])
        return entries

    def _delta(self, piece: Piece | None) -> Json:
        return {"text": piece.text if piece else ""}

    def _sum(self, pieces: list[Piece]) -> Json:
        return {"text": "".join(piece.text for piece in pieces)}

    def _spell_logprobs(self, entries: list[Json]) -> Json:
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [{e["token"]: e["logprob"] for e in (*entry["top_logprobs"], entry)} for entry in entries],
            "text_offset": [entry["offset"] for entry in entries],
        }
