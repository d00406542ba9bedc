"""The body of /v1/messages and of its count_tokens."""

import re
from collections.abc import Iterator, Mapping
from typing import ClassVar, Literal

from pydantic import Field

from skerry.server.anthropic.content import MessageWriter
from skerry.server.bodies import Body, Shape, Stops, function_call, function_choice, function_tool, not_text
from skerry.server.errors import Failure, unsupported
from skerry.server.jobs import Chat, Job, Json

# Claude Code opens its system prompt with this. It differs from one request to the next, so no prefix would be reused.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:(?: *\w+=[^;\n]*;)*\s*")


class Block(Shape):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    tool_name: str = ""
    content: "list[Block] | str | Json" = ""
    is_error: bool = False
    title: str = ""
    source: Json | str = ""

    @property
    def hosted(self) -> bool:
        """Whether it is something that only Anthropic's servers can make or read."""
        return self.type == "redacted_thinking" or self.type.endswith(("_tool_use", "_tool_result"))

    def as_text(self) -> str:
        if self.type == "text":
            return self.text
        if self.type == "tool_reference":
            return self.tool_name
        if self.type == "search_result":
            return f"{self.title}\n{self.source}\n{_text(self.content)}"
        if self.type == "document" and isinstance(self.source, dict) and self.source.get("type") == "text":
            return f"{self.title}\n{self.source.get('data', '')}".removeprefix("\n")
        raise not_text(self.type)


def _text(content: list[Block] | str | Json) -> str:
    if isinstance(content, dict):
        raise Failure(400, "content must be a string or a list of blocks.")
    return content if isinstance(content, str) else "\n".join(block.as_text() for block in content)


class Message(Shape):
    role: Literal["user", "assistant", "system"]
    content: list[Block] | str

    def turns(self) -> Iterator[Json]:
        blocks = [Block(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        results = [block for block in blocks if block.type == "tool_result"]
        for block in results:
            text = ("Error: " if block.is_error else "") + _text(block.content)
            yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": text}
        said = [b for b in blocks if not b.hosted and b.type not in ("tool_result", "tool_use", "thinking")]
        turn: Json = {"role": self.role, "content": _text(said)}
        if thought := "".join(block.thinking for block in blocks):
            turn["reasoning_content"] = thought
        if calls := [function_call(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"]:
            turn["tool_calls"] = calls
        if said or not results:
            yield turn


class Tool(Shape):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json | None = None
    strict: bool = False


class ToolChoice(Shape):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Shape):
    type: str


class Format(Shape):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputConfig(Shape):
    effort: str | None = None
    format: Format | None = None


class MessageBody(Body):
    refused: ClassVar[Mapping[str, object]] = dict.fromkeys(("thread", "resumption", "compaction"))

    messages: list[Message] = Field(min_length=1)
    system: list[Block] | str = ""
    max_tokens: int | None = None
    stop_sequences: Stops | None = None
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: Format | None = None  # the beta's name

    def chat(self) -> Chat:
        system = _BILLING.sub("", _text(self.system))
        messages = [{"role": "system", "content": system}] if system else []
        messages += (turn for message in self.messages for turn in message.turns())
        tools = [
            function_tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools if t.type == "custom"
        ]
        choice = self.tool_choice
        form = self.output_config.format or self.output_format
        thinks = None if self.thinking is None else self.thinking.type != "disabled"
        return Chat(
            messages,
            tools or None,
            function_choice(choice.name) if choice.type == "tool" else choice.type.replace("any", "required"),
            {"type": "json_schema", "json_schema": {"name": "output", "schema": form.json_schema}} if form else None,
            not choice.disable_parallel_tool_use,
            self.template_variables(self.output_config.effort, thinks),
        )

    def job(self) -> Job:
        if self.messages[-1].role == "assistant":
            raise unsupported("Continuing the assistant's message", "End with a message from the user.", "messages")
        options = self.sampling()
        options["max_tokens"], options["stop"] = self.max_tokens, self.stop_sequences
        return Job([self.chat()], options)

    def writer(self, model_name: str) -> MessageWriter:
        return MessageWriter(model_name)
