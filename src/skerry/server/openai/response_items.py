"""An answer as /v1/responses spells it."""

import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from skerry.api.answering.chat import ChatPiece
from skerry.server.blocks import Block, BlockWriter
from skerry.server.errors import Failure
from skerry.server.jobs import Json
from skerry.server.writers import Answer, Event, new_id


class Callee(NamedTuple):
    """A tool as the client knows it. The model sees plain functions only."""

    name: str
    namespace: str | None = None
    custom: bool = False  # it takes text, which the model gives as the argument "input"

    @property
    def spelling(self) -> str:
        return f"{self.namespace.removesuffix('__')}__{self.name}" if self.namespace else self.name


class ResponseWriter(BlockWriter):
    def __init__(self, model_name: str, settings: Json, callees: Mapping[str, Callee]) -> None:
        super().__init__()
        self._id = new_id("")
        self._head = {"id": f"resp_{self._id}", "object": "response", "created_at": int(time.time())}
        self._head |= {"model": model_name, "store": False, **settings}
        self._callees, self._numbers = callees, itertools.count()
        self._output: list[Json] = []
        self._entries: list[Json] = []  # the log probabilities of the open block
        self._unsent: list[Json] = []  # and of tokens whose text is held back

    def opening(self) -> Iterator[Event]:
        yield self._event("created", response=self._response("in_progress"))
        yield from self.heartbeat()

    def heartbeat(self) -> Iterator[Event]:
        """An event and not a comment, since Codex gives up on a stream that has none for minutes."""
        yield self._event("in_progress", response=self._response("in_progress"))

    def failure(self, failure: Failure) -> Iterator[Event]:
        error = {"code": "server_error", "message": str(failure)}
        yield self._event("failed", response=self._response("failed") | {"error": error})

    def closing(self) -> Iterator[Event]:
        response = self.whole()
        yield self._event(response["status"], response=response)

    def whole(self) -> Json:
        (prompt, cached), [answer] = self.prompt_tokens(), self.answers
        cut = answer.finish_reason == "length" and not self.job.only_warms
        return self._response("incomplete" if cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "completed_at": None if cut else int(time.time()),
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                "output_tokens": len(answer.tokens),
                "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
                "total_tokens": prompt + len(answer.tokens),
            },
        }

    def events(self, answer: Answer, piece: ChatPiece) -> Iterator[Event]:
        self._unsent = [] if piece.reasoning or piece.tool_calls else self._unsent + self.logprobs(answer, piece)
        return super().events(answer, piece)

    def block_opened(self, block: Block) -> Iterator[Event]:
        self._entries = []
        yield self._event("output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
        if block.kind != "call":
            yield self._about(block, "content_part.added", part=self._part(block))

    def block_extended(self, block: Block, text: str) -> Iterator[Event]:
        if block.kind == "text":
            entries = self._unsent if len(block.parts) > 1 else _from_start_of(text, self._unsent)
            self._entries += entries
            self._unsent = []
            yield self._about(block, "output_text.delta", delta=text, logprobs=_without_bytes(entries))
        elif block.kind == "reasoning":
            yield self._about(block, "reasoning_text.delta", delta=text)
        elif not self._callee(block).custom:
            yield self._about(block, "function_call_arguments.delta", delta=text)

    def block_closed(self, block: Block) -> Iterator[Event]:
        item = self._item(block, "incomplete" if block.cut_off else "completed")
        if block.kind == "text":
            yield self._about(block, "output_text.done", text=block.text, logprobs=_without_bytes(self._entries))
        elif block.kind == "reasoning":
            yield self._about(block, "reasoning_text.done", text=block.text)
        elif self._callee(block).custom:
            yield self._about(block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._about(block, "custom_tool_call_input.done", input=item["input"])
        else:
            yield self._about(block, "function_call_arguments.done", name=item["name"], arguments=block.text)
        if block.kind != "call":
            yield self._about(block, "content_part.done", part=self._part(block))
        self._output.append(item)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _callee(self, block: Block) -> Callee:
        return self._callees.get(block.name, Callee(block.name))

    def _item_id(self, block: Block) -> str:
        prefix = {"reasoning": "rs", "text": "msg", "call": "fc"}[block.kind]
        return f"{prefix}_{self._id}{block.index}"

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": [*self._entries]}

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._item_id(block), "status": status}
        content = [self._part(block)] if block.parts else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": content}
        callee = self._callee(block)
        item |= {"call_id": block.call_id, "name": callee.name}
        if callee.namespace:
            item["namespace"] = callee.namespace
        if not callee.custom:
            return item | {"type": "function_call", "arguments": block.text}
        text = block.arguments().get("input")
        return item | {"type": "custom_tool_call", "input": text if isinstance(text, str) else block.text}

    def _response(self, status: str) -> Json:
        empty = dict.fromkeys(("error", "incomplete_details", "usage"))
        return {**self._head, "status": status, "output": [*self._output], **empty}

    def _about(self, block: Block, kind: str, **fields: Any) -> Json:
        place = {} if block.kind == "call" else {"content_index": 0}
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **place, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _from_start_of(text: str, entries: list[Json]) -> list[Json]:
    """Leaves out the tokens before a block's first text, such as the mark that closes reasoning."""
    start = bytes(byte for entry in entries for byte in entry["bytes"]).rfind(text.encode())
    ends = itertools.accumulate(len(entry["bytes"]) for entry in entries)
    return [entry for entry, end in zip(entries, ends, strict=True) if end > start]


def _without_bytes(entries: list[Json]) -> list[Json]:
    """As events have them."""

    def brief(entry: Json) -> Json:
        return {"token": entry["token"], "logprob": entry["logprob"]}

    return [brief(entry) | {"top_logprobs": [*map(brief, entry["top_logprobs"])]} for entry in entries]
