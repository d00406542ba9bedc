"""The body of /v1/responses. Nothing is stored, so each request carries its whole conversation."""

from collections.abc import Iterator, Mapping
from typing import ClassVar, Literal

from pydantic import Field

from skerry.server.bodies import Body, Many, Shape
from skerry.server.conversations import function_call, function_choice, function_tool, lines, whole_turns
from skerry.server.errors import Failure, not_text, unsupported
from skerry.server.jobs import Chat, Job, Json
from skerry.server.openai.requests import Alternatives, Effort
from skerry.server.openai.response_items import Callee, ResponseWriter

# What is left in a conversation by tools that only OpenAI can run.
_HOSTED_ITEMS = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp_", "tool_search")
_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_MORE_TOOLS = ("additional_tools", "tool_search_output")
_SEND_ALL = "Send the whole conversation as text."


class Tool(Shape):
    readable = ("function", "custom", "namespace")

    type: str
    name: str = ""
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    format: Json = Field(default_factory=dict)  # of a custom tool's input
    tools: Many["Tool"] = Field(default_factory=list)  # of a namespace

    def callees(self, namespace: str | None = None) -> Iterator[tuple[Callee, "Tool"]]:
        """Hosted tools are left out. A namespace's description is shown once, with its first tool."""
        if self.type == "namespace":
            for index, tool in enumerate(self.tools):
                description = tool.description if index else lines((self.description, tool.description))
                yield from tool.model_copy(update={"description": description}).callees(self.name)
        elif self.type in ("function", "custom"):
            if not self.name:
                raise Failure(400, "Each function or custom tool needs a name.", param="tools")
            yield Callee(self.name, namespace, self.type == "custom"), self

    def as_function(self, name: str) -> Json:
        if self.type == "function":
            return function_tool(name, self.description, self.parameters, self.strict)
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        if grammar := self.format.get("definition"):
            text["description"] += f" It follows this {self.format.get('syntax')} grammar:\n{grammar}"
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return function_tool(name, self.description, schema)

    def repeated(self) -> Json:
        """As a response lists it. The specification has these two keys in every function."""
        given = self.model_dump(exclude_unset=True)
        return {"parameters": None, "strict": False} | given if self.type == "function" else given


class Part(Shape):
    type: str
    text: str | None = None
    refusal: str | None = None


def _text(content: str | list[Part]) -> str:
    if isinstance(content, str):
        return content
    for part in content:
        if part.text is None and part.refusal is None:
            raise not_text(part.type)
    return lines(part.text or part.refusal or "" for part in content)


class Item(Shape):
    readable = (*_CALLS, *_RESULTS, *_MORE_TOOLS, "message", "reasoning")

    type: str = "message"
    role: str = ""
    content: Many[Part] | str = ""
    summary: Many[Part] = Field(default_factory=list)
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str | Json = ""
    input: str = ""
    output: Many[Part] | str = ""
    tools: Many[Tool] = Field(default_factory=list)

    def as_message(self) -> Json | None:
        """None for what the model is not shown."""
        if self.type == "message":
            if not self.role:
                raise unsupported("A reference to an item, or a message with no role,", _SEND_ALL, "input")
            return {"role": self.role, "content": _text(self.content)}
        if self.type == "reasoning":
            thought = _text(self.content or self.summary)
            return {"role": "assistant", "reasoning_content": thought} if thought else None
        if self.type in _CALLS:
            arguments = self.arguments if self.type == "function_call" else {"input": self.input}
            call = function_call(self.call_id, Callee(self.name, self.namespace).spelling, arguments)
            return {"role": "assistant", "tool_calls": [call]}
        if self.type in _RESULTS:
            return {"role": "tool", "tool_call_id": self.call_id, "content": _text(self.output)}
        if self.type in _MORE_TOOLS or self.type.startswith(_HOSTED_ITEMS):
            return None
        raise unsupported(f"An item of type {self.type}", _SEND_ALL, "input")


class Choice(Shape):
    type: str
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: Many["Choice"] = Field(default_factory=list)

    def for_chat(self) -> Json:
        if self.type == "allowed_tools":
            tools = [tool.for_chat() for tool in self.tools if tool.type in ("function", "custom")]
            return {"type": "allowed_tools", "allowed_tools": {"mode": self.mode, "tools": tools}}
        if self.type in ("function", "custom"):
            return function_choice(Callee(self.name, self.namespace).spelling)
        raise unsupported(f"Calling the hosted tool {self.type}", param="tool_choice")


class Reasoning(Shape):
    effort: Effort | None = None


class Text(Shape):
    format: Json | None = None


class CacheOptions(Shape):
    prewarm: bool = False


class ResponseBody(Body):
    refused: ClassVar[Mapping[str, object]] = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "moderation", "context_management")),
        "background": False,
        "truncation": "disabled",
    }

    input: Many[Item] | str
    instructions: str | None = None
    tools: Many[Tool] = Field(default_factory=list)
    tool_choice: Choice | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = None
    reasoning: Reasoning = Field(default_factory=Reasoning)
    text: Text = Field(default_factory=Text)
    include: Many[str] = Field(default_factory=list)
    top_logprobs: Alternatives = 0
    metadata: dict[str, str] = Field(default_factory=dict, fail_fast=True)
    prompt_cache_options: CacheOptions = Field(default_factory=CacheOptions)

    def job(self) -> Job:
        tools = [*{callee.spelling: tool.as_function(callee.spelling) for callee, tool in self._callees()}.values()]
        choice = self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.for_chat()
        form = self.text.format
        if form and form.get("type") == "json_schema":
            form = {"type": "json_schema", "json_schema": {key: form[key] for key in form if key != "type"}}
        variables = self.template_variables(self.reasoning.effort)
        chat = Chat(self._messages(), tools or None, choice, form, self.parallel_tool_calls, variables)
        options = self.sampling()
        options["max_tokens"] = 0 if self.prompt_cache_options.prewarm else self.max_output_tokens
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            options["logprobs"] = self.top_logprobs
        return Job([chat], options)

    def writer(self, model_name: str) -> ResponseWriter:
        """A response repeats its request's settings."""
        always = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p"}
        if_given = {"tool_choice", "text", "reasoning", "top_logprobs"}
        settings = {"tool_choice": "auto"} | self.model_dump(include=always)
        settings |= self.model_dump(include=if_given, exclude_unset=True)
        settings["tools"] = [tool.repeated() for tool in self.tools if tool.type in Tool.readable]
        return ResponseWriter(model_name, settings, {callee.spelling: callee for callee, _ in self._callees()})

    def _messages(self) -> list[Json]:
        """The assistant's reasoning, text and calls are items of their own, and a template wants one message."""
        opening = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return opening + whole_turns(filter(None, map(Item.as_message, self._items())), ["assistant"])

    def _items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def _callees(self) -> Iterator[tuple[Callee, Tool]]:
        for tool in (*self.tools, *(tool for item in self._items() for tool in item.tools)):
            yield from tool.callees()
