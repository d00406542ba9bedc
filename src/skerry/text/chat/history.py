"""Renders a conversation so that nothing in it is lost, whatever the model's template leaves out or insists on."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from skerry.errors import SkerryError
from skerry.text.chat.formats import CallFormat, call_format
from skerry.text.messages import Message, Shield, function_of
from skerry.text.template import ChatTemplate, Conversation, TemplateFailure, ToolsIgnored

_INSTRUCTING = ("system", "developer")
_PROBE = "skerry_probe_{}_"


def render_history(
    template: ChatTemplate,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]] | None = None,
    variables: Mapping[str, Any] | None = None,
    shield: Shield = str,
    open_turn: bool = True,
) -> str:
    """The prompt for the assistant's next turn, or without `open_turn` the conversation alone."""
    given = template.prepare(messages, tools, variables, shield)
    source = template.source(tools)
    form = call_format(source)
    history = _in_call_order([_without_empty_calls(message) for message in given.messages], form)
    if form and any("tool_calls" in message for message in history):
        history = history if form.parallel else list(_one_call_each(history))
        history = [_thinking_or_content(message) for message in history] if form.channels else history
        if not _shows_calls(template, given):
            history = [_calls_as_content(message, form) for message in history]
    if "developer" not in source:
        history = [message | {"role": "system"} if message["role"] == "developer" else message for message in history]
    try:
        return _with_every_instruction(template, given._replace(messages=history), open_turn)
    except ToolsIgnored:
        if form is None:
            raise
        history = _merged([*history, {"role": "system", "content": _describe(given.tools or [], form)}])
        return _with_every_instruction(template, given._replace(messages=history, tools=None), open_turn)


def _with_every_instruction(template: ChatTemplate, given: Conversation, open_turn: bool) -> str:
    """System messages stay where they are if the template shows them there. Else they become one, or a user's."""
    if any(message["role"] in _INSTRUCTING for message in given.messages):
        merged = _merged(given.messages)
        for messages in (given.messages, merged):
            if _shows_instructions(template, given._replace(messages=messages)):
                return template.fill(given._replace(messages=messages), open_turn)
        system, *rest = merged
        if rest and rest[0]["role"] == "user":
            system = rest[0] | {"content": f"{system['content']}\n\n{rest.pop(0)['content']}"}
        given = given._replace(messages=[system | {"role": "user"}, *rest])
    return template.fill(given, open_turn)


def _merged(messages: list[Message]) -> list[Message]:
    content = "\n\n".join(message["content"] for message in messages if message["role"] in _INSTRUCTING)
    rest = [message for message in messages if message["role"] not in _INSTRUCTING]
    return [{"role": "system", "content": content}, *rest]


def _shows_instructions(template: ChatTemplate, given: Conversation) -> bool:
    marks = {at: _PROBE.format(at) for at, message in enumerate(given.messages) if message["role"] in _INSTRUCTING}
    marked = [message | {"content": marks[at]} if at in marks else message for at, message in enumerate(given.messages)]
    return _shows(template, given._replace(messages=marked), list(marks.values()))


def _shows_calls(template: ChatTemplate, given: Conversation) -> bool:
    name = _PROBE.format(0)
    call = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": {"key": name}}}
    probe: list[Message] = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Done", "name": "probe", "tool_call_id": call["id"]},
    ]
    return _shows(template, given._replace(messages=probe), [name])


def _shows(template: ChatTemplate, given: Conversation, marks: list[str]) -> bool:
    with suppress(TemplateFailure):
        prompt = template.fill(given, check_tools=False)
        return all(mark in prompt for mark in marks)
    return False


def _without_empty_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls" or value}


def _in_call_order(messages: list[Message], form: CallFormat | None) -> list[Message]:
    """Results get their call's name and order, since many templates show no ids. Ids get the form that is needed."""
    history: list[Message] = []
    calls: list[Message] = []  # of the latest turn that had any
    given_ids: list[str] = []
    count = 0
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            history += _matched(list(group), calls, given_ids)
            continue
        for message in group:
            if "tool_calls" in message:
                given_ids = [str(call.get("id") or "") for call in message["tool_calls"]]
                distinct = len(set(given_ids) - {""}) == len(given_ids)
                calls = [
                    _call(call, given_ids[at] if distinct else "", count + at, form)
                    for at, call in enumerate(message["tool_calls"])
                ]
                count += len(calls)
                message = message | {"tool_calls": calls}
            history.append(message)
    return history


def _matched(results: list[Message], calls: list[Message], given_ids: list[str]) -> list[Message]:
    """A result belongs to the call with its id, or with no id to the one in its place. Any others come last."""
    places = {own: at for at, own in enumerate(given_ids)}
    placed = []
    for at, result in enumerate(results):
        own = str(result.get("tool_call_id") or "")
        if own and given_ids[at : at + 1] != [own]:
            at = places.get(own, len(calls))
        if at < len(calls):
            result = result | {"name": calls[at]["function"]["name"], "tool_call_id": calls[at]["id"]}
        placed.append((at, result))
    return [result for _, result in sorted(placed, key=lambda pair: pair[0])]


def _call(given: Message, given_id: str, number: int, form: CallFormat | None) -> Message:
    function = {key: value for key, value in function_of(given).items() if value is not None}
    if not isinstance(function.get("name"), str):
        raise SkerryError(
            'An earlier tool call has no name. Give each as {"function": {"name": ..., "arguments": ...}}.'
        )
    if not isinstance(function.setdefault("arguments", {}), dict) and form and form.parameter:
        # A call that was cut off. These templates fail on it, or leave it out, unless it is a mapping.
        function["arguments"] = {"arguments": function["arguments"]}
    own = given_id or f"call_{number}"
    if form and form.ids == "numbered":
        own = f"functions.{function['name']}:{number}"
    elif form and form.ids == "nine characters" and not re.fullmatch("[A-Za-z0-9]{9}", own):
        own = hashlib.sha256(own.encode(errors="replace")).hexdigest()[:9]
    return {"id": own, "type": "function", "function": function}


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """A turn with several calls becomes several turns, each followed by its result."""
    waiting: dict[str, Message] = {}
    for message in messages:
        while waiting and (message["role"] != "tool" or str(message.get("tool_call_id")) in waiting):
            yield {"role": "assistant", "content": "", "tool_calls": [waiting.popitem()[1]]}
        if "tool_calls" in message:
            first, *rest = message["tool_calls"]
            waiting = {call["id"]: call for call in reversed(rest)}  # popitem takes from the end
            message = message | {"tool_calls": [first]}
        yield message
    for call in reversed(waiting.values()):
        yield {"role": "assistant", "content": "", "tool_calls": [call]}


def _thinking_or_content(message: Message) -> Message:
    """Harmony's template refuses a call that has both."""
    if "tool_calls" in message and message.get("content") and message.get("thinking"):
        return message | {"thinking": f"{message['thinking']}\n\n{message['content']}", "content": ""}
    return message


def _calls_as_content(message: Message, form: CallFormat) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": message.get("content", "") + form.write(calls)}


def _describe(tools: list[Any], form: CallFormat) -> str:
    """For a template that shows calls but not the tools themselves, as DeepSeek's do."""
    listed = "\n".join(json.dumps(function_of(tool), ensure_ascii=False) for tool in tools)
    example = form.write([("tool_name", {"parameter": "value"})])
    return f"## Tools\n\nYou can call these tools:\n\n{listed}\n\nWrite a call in exactly this form:\n\n{example}"
