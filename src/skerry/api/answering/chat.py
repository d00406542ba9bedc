"""An assistant's turn, piece by piece and whole."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from skerry.api.answering.completion import Stream
from skerry.engine import Generation, Logprobs
from skerry.text.chat.deltas import ToolCall, ToolCallDelta, join_calls
from skerry.text.chat.parser import TurnParser

__all__ = ["ChatCompletion", "ChatFinishReason", "ChatPiece", "ChatStream", "ToolCall", "ToolCallDelta"]

ChatFinishReason = Literal["stop", "length", "tool_calls"]


class ChatPiece(NamedTuple):
    """What one token made certain. Where it holds several kinds, they came in the order reasoning, text, calls."""

    text: str
    token: int
    finish_reason: ChatFinishReason | None  # set on the last piece
    logprobs: Logprobs | None = None
    reasoning: str = ""
    tool_calls: tuple[ToolCallDelta, ...] = ()


@dataclass(frozen=True)
class ChatCompletion:
    text: str
    tokens: list[int]
    finish_reason: ChatFinishReason
    prompt_tokens: int
    reasoning: str
    tool_calls: list[ToolCall]
    logprobs: list[Logprobs]
    cached_tokens: int = field(compare=False)

    @property
    def message(self) -> dict[str, Any]:
        """The turn in OpenAI's form, to add to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message


class ChatStream(Iterator[ChatPiece]):
    """One piece for each token of `plain`, which is the turn as the model spells it."""

    def __init__(self, plain: Stream, parser: TurnParser) -> None:
        self.plain, self._parser = plain, parser
        self.prompt_tokens = plain.prompt_tokens

    @property
    def request(self) -> Generation:
        return self.plain.request

    @property
    def ended(self) -> bool:
        return self.plain.ended

    @property
    def cached_tokens(self) -> int:
        return self.plain.cached_tokens

    @property
    def stop_string(self) -> str | None:
        return self.plain.stop_string

    def start(self) -> None:
        self.plain.start()

    def close(self) -> None:
        self.plain.close()

    def __next__(self) -> ChatPiece:
        piece = next(self.plain)
        reason: ChatFinishReason | None = piece.finish_reason
        delta = self._parser.finish(piece.text) if reason else self._parser.feed(piece.text)
        if reason == "stop" and self._parser.called:
            reason = "length" if self._parser.broken else "tool_calls"
        return ChatPiece(delta.text, piece.token, reason, piece.logprobs, delta.reasoning, tuple(delta.tool_calls))

    def complete(self) -> ChatCompletion:
        """Read to the end."""
        with closing(self):
            pieces = list(self)
        return ChatCompletion(
            "".join(piece.text for piece in pieces),
            [piece.token for piece in pieces],
            (pieces[-1].finish_reason if pieces else None) or "length",
            self.prompt_tokens,
            "".join(piece.reasoning for piece in pieces),
            join_calls(call for piece in pieces for call in piece.tool_calls),
            [piece.logprobs for piece in pieces if piece.logprobs],
            self.cached_tokens,
        )
