"""What a request allows the assistant's next turn to be."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from skerry.errors import SkerryError
from skerry.text.chat.formats import CallFormat, ReasoningFormat, call_format, reasoning_format
from skerry.text.chat.schemas import Schema
from skerry.text.messages import function_of, plain_data, prepare_tools

TOOL_NAME = re.compile(r"[\w.:/-]+")

ToolChoice = str | Mapping[str, Any]


@dataclass(frozen=True)
class Turn:
    calls: CallFormat | None
    reasoning: ReasoningFormat | None  # None too if the prompt has closed the block
    reasoning_open: bool  # whether the prompt has opened it
    tools: Mapping[str, Schema]  # the parameters of each tool that may be called
    strict: frozenset[str]  # the tools whose arguments must fit their schema
    choice: Literal["none", "auto", "required"]
    parallel: bool
    answer: Schema | None  # what the text must fit

    @property
    def constrained(self) -> bool:
        if self.answer is not None:
            return True
        if self.calls is None or not self.tools:
            return False
        return self.choice != "auto" or bool(self.strict) or (self.calls.parallel and not self.parallel)


def check_tools(tools: Any) -> list[dict[str, Any]] | None:
    """The tools in OpenAI's form, with the description and parameters that templates take for granted."""
    checked: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(prepare_tools(tools, str) or ()):
        function = tool.get("function", {key: value for key, value in tool.items() if key != "type"})
        name = function.get("name") if isinstance(function, dict) else None
        if tool.get("type", "function") != "function" or not isinstance(name, str) or not TOOL_NAME.fullmatch(name):
            raise SkerryError(
                f"tools[{index}] must be a function with a name made of letters, digits and _ . : / -, such as "
                '{"type": "function", "function": {"name": "weather", "parameters": {...}}}.'
            )
        if name in checked:
            raise SkerryError(f"Two tools are named {name!r}. Give each its own name.")
        function = {key: value for key, value in function.items() if value is not None}
        function.setdefault("description", "")
        if not isinstance(function.setdefault("parameters", _no_parameters()), dict):
            raise SkerryError(f"The parameters of the tool {name!r} must be a JSON schema of an object.")
        checked[name] = {"type": "function", "function": function}
    return list(checked.values()) or None


def narrowed(
    tools: list[dict[str, Any]] | None, tool_choice: ToolChoice | None
) -> tuple[list[dict[str, Any]] | None, ToolChoice | None]:
    """A choice of `allowed_tools` becomes just those tools, and its mode. `tools` come from `check_tools`."""
    match plain_data(tool_choice, str):
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(listed)}}:
            known = {tool["function"]["name"]: tool for tool in tools or ()}
            allowed = {_named(each, known) for each in listed if not _is_hosted(each)}
            return [tool for name, tool in known.items() if name in allowed] or None, mode
        case {"type": "allowed_tools"}:
            raise SkerryError('tool_choice needs "allowed_tools": {"mode": "auto" or "required", "tools": [...]}.')
    return tools, tool_choice


def plan_turn(
    template: str,
    prompt: str,
    tools: list[dict[str, Any]] | None,
    tool_choice: ToolChoice | None = None,
    response_format: Mapping[str, Any] | None = None,
    parallel: bool = True,
) -> Turn:
    """`template` is the Jinja that rendered `prompt`, and `tools` and `tool_choice` come from `narrowed`."""
    functions = {tool["function"]["name"]: tool["function"] for tool in tools or ()}
    choice, only = _choice(plain_data(tool_choice, str), list(functions))
    calls, reasoning = call_format(template), reasoning_format(template)
    if calls is None and functions and (choice == "required" or not parallel):
        raise SkerryError(
            "Skerry does not know how this model's chat template writes tool calls, so it cannot force or limit them. "
            "Leave out tool_choice and parallel_tool_calls, or give another template with --chat-template."
        )
    end = prompt.rstrip()
    if reasoning and end.endswith(reasoning.closing):
        reasoning = None
    allowed = [only] if only else list(functions)
    return Turn(
        calls,
        reasoning,
        reasoning is not None and end.endswith(reasoning.opening),
        {name: _enforced(functions[name]["parameters"]) for name in allowed},
        frozenset(name for name in allowed if choice == "required" or functions[name].get("strict")),
        choice,
        parallel and not only,
        _answer_schema(plain_data(response_format, str)),
    )


def _no_parameters() -> Schema:
    return {"type": "object", "properties": {}}


def _enforced(parameters: Schema) -> Schema:
    """As a schema, a tool with no parameters would allow any."""
    return parameters | {"additionalProperties": False} if parameters == _no_parameters() else parameters


def _choice(given: Any, names: list[str]) -> tuple[Literal["none", "auto", "required"], str | None]:
    if given is None or given in ("auto", "none"):
        return ("auto" if names and given != "none" else "none"), None
    if given == "required":
        if not names:
            raise SkerryError('tool_choice is "required", but there are no tools. Give some, or leave it out.')
        return "required", None
    return "required", _named(given, names)


def _named(given: Any, names: Collection[str]) -> str:
    function = function_of(given)
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise SkerryError(
            'tool_choice must be "none", "auto" or "required", or name a tool as '
            '{"type": "function", "function": {"name": ...}}.'
        )
    if name not in names:
        raise SkerryError(f"tool_choice names {name!r}, but the tools are: {', '.join(names) or 'none'}.")
    return name


def _is_hosted(tool: Any) -> bool:
    """Such as web_search, which only its vendor can run."""
    return isinstance(tool, dict) and tool.get("type", "function") != "function"


def _answer_schema(given: Any) -> Schema | None:
    kind = given.get("type") if isinstance(given, dict) else None
    if given is None or kind == "text":
        return None
    if kind == "json_object":
        return {"type": "object"}
    if kind == "json_schema" and isinstance(holder := given.get("json_schema"), dict):
        schema = holder.get("schema", {"type": "object"})
        if isinstance(schema, dict):
            return schema
    raise SkerryError(
        'response_format must be {"type": "text"}, {"type": "json_object"} or '
        '{"type": "json_schema", "json_schema": {"schema": {...}}}.'
    )
