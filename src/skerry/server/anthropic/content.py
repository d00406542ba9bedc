"""An answer as /v1/messages spells it."""

from collections.abc import Iterator

from skerry.server.blocks import Block, BlockWriter
from skerry.server.errors import Failure
from skerry.server.jobs import Json
from skerry.server.writers import Event, new_id

_SIGNATURE = "unsigned"  # clients drop a thinking block that has none, and the model should see it again


class MessageWriter(BlockWriter):
    def __init__(self, model_name: str) -> None:
        super().__init__()
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model_name}

    def opening(self) -> Iterator[Event]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": {**self._head, **empty, "usage": self._usage()}}

    def heartbeat(self) -> Iterator[Event]:
        yield {"type": "ping"}

    def failure(self, failure: Failure) -> Iterator[Event]:
        yield failure.for_anthropic()

    def closing(self) -> Iterator[Event]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def whole(self) -> Json:
        return {**self._head, "content": [*map(_content, self.blocks)], **self._ending(), "usage": self._usage()}

    def block_opened(self, block: Block) -> Iterator[Event]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def block_extended(self, block: Block, text: str) -> Iterator[Event]:
        kind, key = {
            "text": ("text_delta", "text"),
            "reasoning": ("thinking_delta", "thinking"),
            "call": ("input_json_delta", "partial_json"),
        }[block.kind]
        yield _delta(block, {"type": kind, key: text})

    def block_closed(self, block: Block) -> Iterator[Event]:
        if block.kind == "reasoning":
            yield _delta(block, {"type": "signature_delta", "signature": _SIGNATURE})
        yield {"type": "content_block_stop", "index": block.index}

    def _ending(self) -> Json:
        [answer], stop_string = self.answers, None
        if answer.finish_reason == "length":
            # A call that the model left unfinished ends so too, and clients know that case as max_tokens.
            asked = len(answer.tokens) == self.job.options.get("max_tokens")
            full = answer.stream.prompt_tokens + len(answer.tokens) == self.model.context
            reason = "model_context_window_exceeded" if full and not asked else "max_tokens"
        elif answer.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            stop_string = answer.stream.stop_string
            reason = "stop_sequence" if stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop_string}

    def _usage(self) -> Json:
        """Anthropic's input_tokens leaves out those that were cached."""
        prompt, cached = self.prompt_tokens()
        return {
            "input_tokens": prompt - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(self.answers[0].tokens),
            "output_tokens_details": {"thinking_tokens": self.answers[0].reasoning_tokens},
        }


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.parts else ""}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": block.arguments()}
