"""The body of /v1/responses. Nothing is stored, so each request carries its whole conversation."""

from collections.abc import Iterator, Mapping
from typing import ClassVar, Literal

from pydantic import Field

from skerry.server.bodies import Body, Shape, function_call, function_choice, function_tool, not_text
from skerry.server.errors import Failure, unsupported
from skerry.server.jobs import Chat, Job, Json
from skerry.server.openai.requests import Alternatives, Effort
from skerry.server.openai.response_items import Callee, ResponseWriter

# What is left in a conversation by tools that only OpenAI can run.
_HOSTED_ITEMS = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp_", "tool_search")


class Tool(Shape):
    type: str
    name: str = ""
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    format: Json = Field(default_factory=dict)  # of a custom tool's input
    tools: list["Tool"] = Field(default_factory=list)  # of a namespace

    def as_function(self, name: str) -> Json:
        if self.type == "function":
            return function_tool(name, self.description, self.parameters, self.strict)
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        if grammar := self.format.get("definition"):
            text["description"] += f" It follows this {self.format.get('syntax')} grammar:\n{grammar}"
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return function_tool(name, self.description, schema)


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
    return "\n".join(part.text or part.refusal or "" for part in content)


class Item(Shape):
    type: str = "message"
    role: str = ""
    content: list[Part] | str = ""
    summary: list[Part] = Field(default_factory=list)
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str | Json = ""
    input: str = ""
    output: list[Part] | str = ""
    tools: list[Tool] = Field(default_factory=list)


class Choice(Shape):
    type: str
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list["Choice"] = Field(default_factory=list)


class Reasoning(Shape):
    effort: Effort | None = None


class Text(Shape):
    format: Json | None = None


class ResponseBody(Body):
    refused: ClassVar[Mapping[str, object]] = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "moderation", "context_management")),
        "background": False,
        "truncation": "disabled",
    }

    input: list[Item] | str
    instructions: str | None = None
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: Choice | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = None
    reasoning: Reasoning = Field(default_factory=Reasoning)
    text: Text = Field(default_factory=Text)
    include: list[str] = Field(default_factory=list)
    top_logprobs: Alternatives = 0
    metadata: dict[str, str] = Field(default_factory=dict)

    def job(self) -> Job:
        tools = {callee.spelling: tool.as_function(callee.spelling) for callee, tool in self._callees()}
        choice: str | Json
        if isinstance(self.tool_choice, str):
            choice = self.tool_choice
        elif self.tool_choice.type == "allowed_tools":
            allowed = {Callee(tool.name, tool.namespace).spelling for tool in self.tool_choice.tools}
            tools, choice = {name: tool for name, tool in tools.items() if name in allowed}, self.tool_choice.mode
        elif self.tool_choice.type in ("function", "custom"):
            choice = function_choice(Callee(self.tool_choice.name, self.tool_choice.namespace).spelling)
        else:
            raise unsupported(f"Calling the hosted tool {self.tool_choice.type}", param="tool_choice")
        form = self.text.format
        if form and form.get("type") == "json_schema":
            form = {"type": "json_schema", "json_schema": {key: form[key] for key in form if key != "type"}}
        variables = self.template_variables(self.reasoning.effort)
        chat = Chat(self._messages(), [*tools.values()] or None, choice, form, self.parallel_tool_calls, variables)
        options = self.sampling()
        options["max_tokens"] = self.max_output_tokens
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            options["logprobs"] = self.top_logprobs
        return Job([chat], options)

    def writer(self, model_name: str) -> ResponseWriter:
        repeated = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p"}
        settings = self.model_dump(include=repeated) | {"tool_choice": "auto"}
        settings |= self.model_dump(include={"tool_choice", "text"}, exclude_unset=True)
        usable = (tool for tool in self.tools if tool.type in ("function", "custom", "namespace"))
        settings["tools"] = [tool.model_dump(exclude_unset=True) for tool in usable]
        return ResponseWriter(model_name, settings, {callee.spelling: callee for callee, _ in self._callees()})

    def _items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def _callees(self) -> Iterator[tuple[Callee, Tool]]:
        """Hosted tools are left out."""
        for outer in (*self.tools, *(tool for item in self._items() for tool in item.tools)):
            namespace = outer.name if outer.type == "namespace" else None
            for tool in outer.tools if namespace else [outer]:
                if tool.type in ("function", "custom"):
                    if not tool.name:
                        raise Failure(400, "Each function or custom tool needs a name.", param="tools")
                    yield Callee(tool.name, namespace, tool.type == "custom"), tool

    def _messages(self) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []

        def turn() -> Json:
            """The assistant's reasoning, text and calls are items of their own, and a template wants one message."""
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            return messages[-1]

        for item in self._items():
            if item.type == "message" and item.role == "assistant":
                turn()["content"] += ("\n" if turn()["content"] else "") + _text(item.content)
            elif item.type == "message":
                messages.append({"role": item.role, "content": _text(item.content)})
            elif item.type == "reasoning":
                if thought := _text(item.content or item.summary):
                    turn()["reasoning_content"] = turn().get("reasoning_content", "") + thought
            elif item.type in ("function_call", "custom_tool_call"):
                arguments = item.arguments if item.type == "function_call" else {"input": item.input}
                call = function_call(item.call_id, Callee(item.name, item.namespace).spelling, arguments)
                turn().setdefault("tool_calls", []).append(call)
            elif item.type in ("function_call_output", "custom_tool_call_output"):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)})
            elif item.type != "additional_tools" and not item.type.startswith(_HOSTED_ITEMS):
                raise unsupported(f"An item of type {item.type}", "Send the whole conversation as text.", "input")
        return messages
