"""Checks a conversation and puts it in the form that chat templates expect."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from skerry.errors import SkerryError

Message = dict[str, Any]
Shield = Callable[[str], str]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_EXAMPLE = '{"role": "user", "content": "Hi"}'


class _ParsedArguments(dict[str, Any]):
    """A tool call's arguments that came as JSON. A template that prints them bare must not get Python's repr."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)


def plain_data(value: Any, shield: Shield) -> Any:
    """A copy made of JSON's types alone, so that a template can reach none of the caller's objects."""
    if isinstance(value, str):
        return shield(str.__str__(value))
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, np.generic):
        return plain_data(value.item(), shield)
    if isinstance(value, Mapping) and not any(isinstance(key, tuple) for key in value):
        return {plain_data(key, shield): plain_data(item, shield) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_data(item, shield) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return plain_data(dataclasses.asdict(value), shield)
    if hasattr(value, "model_dump"):  # the OpenAI client's messages
        return plain_data(value.model_dump(), shield)
    raise SkerryError(f"Messages, tools and template variables must be JSON data, not {type(value).__name__}.")


def prepare_tools(tools: Any, shield: Shield) -> list[Any] | None:
    if tools is None:
        return None
    schemas = plain_data(tools, shield)
    if not isinstance(schemas, list) or not all(isinstance(schema, dict) for schema in schemas):
        raise SkerryError('Tools must be a list of JSON schemas, such as {"type": "function", "function": {...}}.')
    return schemas


def prepare_messages(messages: Any, shield: Shield) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise SkerryError(f"A chat needs a list of one or more messages, such as [{_EXAMPLE}].")
    return [_prepare(plain_data(message, str), f"messages[{index}]", shield) for index, message in enumerate(messages)]


def check_roles(messages: list[Message], template: str) -> None:
    """Many templates print any role, or skip a message whose role they do not know."""
    for index, role in enumerate(message["role"] for message in messages):
        if role not in _ROLES and f'"{role}"' not in template and f"'{role}'" not in template:
            raise SkerryError(
                f"messages[{index}] has the role {role!r}, which this model's chat template does not name. "
                f"Use one of {', '.join(_ROLES)}."
            )


def dialects(messages: list[Message]) -> Iterator[list[Message]]:
    """The same conversation in each form that some template insists on, the usual one first."""
    yield messages
    if any("content" not in message or "tool_calls" in message for message in messages):
        filled = [{**message, "content": message.get("content", "")} for message in messages]
        yield filled
        yield [_with_json_arguments(message) for message in filled]


def _prepare(given: Any, name: str, shield: Shield) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str) or not given["role"]:
        raise SkerryError(f"{name} must be a mapping with a role, such as {_EXAMPLE}.")
    message = _in_current_form({key: value for key, value in given.items() if value is not None})
    if "content" in message:
        message["content"] = _text_of(message["content"], name)
    elif message["role"] != "assistant":
        raise SkerryError(f"{name} has no content. Give it some, as in {_EXAMPLE}.")
    for key in ("reasoning_content", "thinking", "reasoning"):
        if key in message:  # templates read it under either of two names
            message = {"thinking": message[key], **message, "reasoning_content": message[key]}
            break
    shielded: Message = plain_data(message, shield)
    calls = message.get("tool_calls", [])
    if calls and message["role"] != "assistant":
        raise SkerryError(f"{name} has tool_calls, which only an assistant's message can. Leave them out.")
    if not isinstance(calls, list) or not all(isinstance(function_of(call), dict) for call in calls):
        raise SkerryError(
            f'{name} needs its tool_calls as a list of {{"function": {{"name": ..., "arguments": ...}}}}.'
        )
    for call, shielded_call in zip(calls, shielded.get("tool_calls", []), strict=True):
        # Parsed before it is shielded, since JSON's escapes can hide a spelling.
        if (arguments := _json_object(function_of(call).get("arguments"))) is not None:
            function_of(shielded_call)["arguments"] = _ParsedArguments(
                plain_data(arguments, lambda text: shield(_without_surrogates(text)))
            )
    return shielded


def _in_current_form(message: Message) -> Message:
    """OpenAI's refusals and its older function calls, as the content, calls and results that templates read."""
    if "refusal" in message and not message.get("content"):
        message["content"] = message.pop("refusal")
    if "function_call" in message and not message.get("tool_calls"):
        message["tool_calls"] = [{"type": "function", "function": message.pop("function_call")}]
    return {"content": "", **message, "role": "tool"} if message["role"] == "function" else message


def _without_surrogates(text: str) -> str:
    """A model can write half of a pair as a JSON escape. It stays an escape, or the chat could never go on."""
    return text.encode(errors="backslashreplace").decode()


def _text_of(content: Any, name: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise SkerryError(f"The content of {name} must be a string or a list of text parts.")
    return "".join(_text_of_part(part, name) for part in content)


def _text_of_part(part: Any, name: str) -> str:
    text = part.get("text", part.get("refusal")) if isinstance(part, dict) else None
    if not isinstance(text, str):
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        raise SkerryError(
            f'{name} has a part of type {kind} with no text. Parts must be {{"type": "text", "text": "..."}}.'
        )
    return text


def function_of(call: Any) -> Any:
    return call.get("function", call) if isinstance(call, dict) else None


def _json_object(arguments: Any) -> dict[str, Any] | None:
    if not isinstance(arguments, str):
        return None
    try:
        parsed = json.loads(arguments or "{}")
    except ValueError:
        return None  # a model's own broken call, sent back as history, stays as it was written
    return parsed if isinstance(parsed, dict) else None


def _with_json_arguments(message: Message) -> Message:
    copy: Message = plain_data(message, str)
    for function in map(function_of, copy.get("tool_calls", [])):
        if isinstance(function.get("arguments"), dict):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return copy
