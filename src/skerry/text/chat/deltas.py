"""The parts of an assistant's turn, as they arrive and whole."""

from collections.abc import Iterable
from typing import NamedTuple


class ToolCallDelta(NamedTuple):
    index: int  # type: ignore[assignment]  # of the call in its turn, from 0. Calls come one after another
    id: str | None  # this and the name are set in a call's first delta only
    name: str | None
    arguments: str  # the next part of a JSON object's text


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # a JSON object, unless the answer was cut off inside it


class Delta(NamedTuple):
    text: str
    reasoning: str
    tool_calls: list[ToolCallDelta]


def join_calls(deltas: Iterable[ToolCallDelta]) -> list[ToolCall]:
    calls: dict[int, list[ToolCallDelta]] = {}
    for delta in deltas:
        calls.setdefault(delta.index, []).append(delta)
    return [
        ToolCall(parts[0].id or "", parts[0].name or "", "".join(part.arguments for part in parts))
        for parts in calls.values()
    ]
