"""The body of /v1/messages and of its count_tokens."""

import re
from collections.abc import Iterator, Mapping
from typing import ClassVar, Literal

from pydantic import Field

from skerry.server.anthropic.content import MessageWriter
from skerry.server.bodies import Body, Many, Shape, Stops
from skerry.server.conversations import function_call, function_choice, function_tool, lines, whole_turns
from skerry.server.errors import Failure, not_text, unsupported
from skerry.server.jobs import Chat, Job, Json

# Claude Code opens its system prompt with this. It differs from one request to the next, so no prefix would be reused.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:(?: *\w+=[^;\n]*;)*\s*")


class Source(Shape):
    """Of a document."""

    type: str
    data: str = ""
    content: "Many[Block] | str" = ""

    def as_text(self) -> str:
        if self.type not in ("text", "content"):
            raise not_text(f"document ({self.type})")
        return self.data or _text(self.content)


class Block(Shape):
    readable = ("text", "thinking", "tool_use", "tool_result", "tool_reference", "search_result", "document")

    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    tool_name: str = ""
    content: "Many[Block] | str" = ""
    is_error: bool = False
    title: str = ""
    context: str = ""
    source: Source | str = ""  # a search result's is its address

    @property
    def hosted(self) -> bool:
        """Whether it is something that only Anthropic's servers can make or read."""
        return self.type == "redacted_thinking" or self.type.endswith(("_tool_use", "_tool_result"))

    def as_text(self) -> str:
        if self.type == "text":
            return self.text
        if self.type == "tool_reference":
            return self.tool_name
        if self.type in ("search_result", "document"):
            source = self.source if isinstance(self.source, str) else self.source.as_text()
            return lines((self.title, self.context, source, _text(self.content)))
        raise not_text(self.type)


def _text(content: list[Block] | str) -> str:
    return content if isinstance(content, str) else lines(block.as_text() for block in content)


class Message(Shape):
    role: Literal["user", "assistant", "system"]
    content: Many[Block] | str | None = None  # a system message may have only settings, which are ignored
    clear_at: str = "never"

    def parts(self) -> Iterator[Json]:
        """As messages of their own. The results of tools come first, since they must follow the calls."""
        if self.content is None and self.role != "system":
            raise Failure(400, f"A message from the {self.role} has no content. Give it some.", param="messages")
        blocks = [Block(type="text", text=self.content)] if isinstance(self.content, str) else self.content or []
        for block in sorted(blocks, key=lambda block: block.type != "tool_result"):
            if block.type == "tool_result":
                text = ("Error: " if block.is_error else "") + _text(block.content)
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": text}
            elif block.type == "tool_use":
                yield {"role": self.role, "tool_calls": [function_call(block.id, block.name, block.input)]}
            elif block.type == "thinking":
                yield {"role": self.role, "reasoning_content": block.thinking}
            elif not block.hosted:
                yield {"role": self.role, "content": block.as_text()}


class Tool(Shape):
    readable = ("custom",)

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
    refused: ClassVar[Mapping[str, object]] = {"thread": None, "compaction": None, "resumption": {"type": "disabled"}}

    messages: Many[Message] = Field(min_length=1)
    system: Many[Block] | str = ""
    max_tokens: int | None = None
    stop_sequences: Stops | None = None
    tools: Many[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: Format | None = None  # the beta's name

    def chat(self) -> Chat:
        tools = [
            function_tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools if t.type == "custom"
        ]
        choice = self.tool_choice
        form = self.output_config.format or self.output_format
        thinks = None if self.thinking is None else self.thinking.type != "disabled"
        return Chat(
            self._turns(),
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

    def _turns(self) -> list[Json]:
        last_user = max((at for at, message in enumerate(self.messages) if message.role == "user"), default=0)
        parts = [{"role": "system", "content": _BILLING.sub("", _text(self.system))}]
        for at, message in enumerate(self.messages):
            if message.clear_at != "next_user_message" or at >= last_user:
                parts += message.parts()
        turns = whole_turns(parts, ("system", "user", "assistant"))
        return [turn for turn in turns if turn["role"] != "system" or turn["content"]]
