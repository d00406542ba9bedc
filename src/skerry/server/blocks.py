"""An answer as a list of blocks, which is how /v1/responses and /v1/messages both give it."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from pydantic_core import from_json

from skerry.api.answering.chat import ChatPiece
from skerry.server.jobs import Json
from skerry.server.writers import Answer, Event, Writer

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    """A run of reasoning, a run of text, or one tool call."""

    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    parts: list[str] = field(default_factory=list)
    cut_off: bool = False  # by the limit on tokens

    @property
    def text(self) -> str:
        return "".join(self.parts)

    def arguments(self) -> Json:
        """A call's, as far as they go: the answer may have been cut off."""
        try:
            parsed = from_json(self.text, allow_inf_nan=False, allow_partial=True)
        except ValueError:
            return {}
        return parsed if isinstance(parsed, dict) else {}


class BlockWriter(Writer):
    """For an API whose one answer is a list of blocks, each of which is opened, extended and closed."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []

    def events(self, answer: Answer, piece: ChatPiece) -> Iterator[Event]:
        if piece.reasoning:
            yield from self._add("reasoning", piece.reasoning)
        if piece.text:
            yield from self._add("text", piece.text)
        for call in piece.tool_calls:
            yield from self._add("call", call.arguments, call.id or "", call.name or "")
        if piece.finish_reason and self.blocks:
            self.blocks[-1].cut_off = piece.finish_reason == "length"
            yield from self.block_closed(self.blocks[-1])

    def _add(self, kind: Kind, text: str, call_id: str = "", name: str = "") -> Iterator[Event]:
        last = self.blocks[-1] if self.blocks else None
        if last is None or last.kind != kind or call_id not in ("", last.call_id):
            if last:
                yield from self.block_closed(last)
            self.blocks.append(last := Block(len(self.blocks), kind, call_id, name))
            yield from self.block_opened(last)
        if text:
            last.parts.append(text)
            yield from self.block_extended(last, text)

    @abstractmethod
    def block_opened(self, block: Block) -> Iterable[Event]: ...

    @abstractmethod
    def block_extended(self, block: Block, text: str) -> Iterable[Event]: ...

    @abstractmethod
    def block_closed(self, block: Block) -> Iterable[Event]: ...
