"""The parts of a conversation in the Python API's form, which is that of OpenAI's chat completions."""

from collections.abc import Collection, Iterable
from itertools import groupby

from skerry.server.jobs import Json


def function_tool(name: str, description: str, parameters: Json | None, strict: bool = False) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | {"strict": True} if strict else function}


def function_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def function_call(call_id: str, name: str | None, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def lines(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))


def whole_turns(messages: Iterable[Json], roles: Collection[str]) -> list[Json]:
    """Each run of messages in one of these roles becomes one message. Many templates insist that turns alternate."""
    turns: list[Json] = []
    for role, run in groupby(messages, lambda message: message["role"]):
        same = list(run)
        turns += [_joined(role, same)] if role in roles else same
    return turns


def _joined(role: str, messages: list[Json]) -> Json:
    turn: Json = {"role": role, "content": lines(message.get("content", "") for message in messages)}
    if thought := "".join(message.get("reasoning_content", "") for message in messages):
        turn["reasoning_content"] = thought
    if calls := [call for message in messages for call in message.get("tool_calls", ())]:
        turn["tool_calls"] = calls
    return turn
