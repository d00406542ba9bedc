"""Fuzzes a chat request's way to a prompt, a grammar and a parser. Run from the repository's root:

    python -m fuzz.chat_requests -max_total_time=60

An input picks a format, and then changes a valid request in a few places. Only a SkerryError may come of it.
"""

import copy
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["skerry.text.chat", "skerry.text.messages"]):
    from skerry.errors import SkerryError
    from skerry.text import ChatTemplate
    from skerry.text.chat.grammar import turn_grammar
    from skerry.text.chat.guidance import Guide
    from skerry.text.chat.history import render_history
    from skerry.text.chat.turn import check_tools, plan_turn
    from tests.chat.samples import ASK, CALLS, TEMPLATES, exchange, parse, written
    from tests.text.support import folder_text
    from tests.text.tiny_tokenizer import save_tokenizer

PROPERTIES = {
    "code": {"type": "string", "pattern": "^0+$", "maxLength": 4},
    "count": {"anyOf": [{"type": "integer"}, {"enum": ["all", None]}]},
    "filter": {"$ref": "#/$defs/any"},
    "note": {"type": ["string", "null"]},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["code"], "$defs": {"any": {"type": "object"}}}
REQUEST = {
    "messages": [{"role": "developer", "content": [{"type": "text", "text": "Rule"}]}, *ASK, *exchange(CALLS)],
    "tools": [{"type": "function", "function": {"name": "find", "strict": True, "parameters": SCHEMA}}],
    "choice": {"function": {"name": "find"}},
    "format": {"type": "json_schema", "json_schema": {"schema": {"type": "array", "items": {"const": 1}}}},
}
WORDS = [
    *("role", "content", "tool_calls", "tool_call_id", "function", "function_call", "arguments", "name", "id"),
    *("refusal", "thinking", "system", "user", "assistant", "tool", "auto", "required"),
    *("type", "string", "object", "array", "$ref", "#", "#/properties/count", "allOf", "anyOf", "oneOf"),
    *("const", "enum", "properties", "additionalProperties", "pattern", "minLength", "maxLength"),
]
VALUES = [None, True, False, 0, -1, 1.5, 10**30, float("nan"), "", "\ud800", "\0", "/", "\\", "{}", [], {}, *WORDS]


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


def changed(choices):
    request = copy.deepcopy(REQUEST)
    for _ in range(choices.ConsumeIntInRange(0, 4)):
        places = list(containers(request))
        place = choices.PickValueInList(places)
        value = choices.PickValueInList([*VALUES, *places[1:], choices.ConsumeUnicode(choices.ConsumeIntInRange(0, 6))])
        if isinstance(place, list):
            place.insert(choices.ConsumeIntInRange(0, len(place)), copy.deepcopy(value))
        else:
            place[choices.PickValueInList([*place, *place, *WORDS])] = copy.deepcopy(value)
    return request


def check(data: bytes) -> None:
    choices = atheris.FuzzedDataProvider(data)
    name = choices.PickValueInList(list(TEMPLATES))
    request = changed(choices)
    with suppress(SkerryError):
        tools = check_tools(request["tools"])
        TEXT.tokenizer.encode_shielded(render_history(COMPILED[name], request["messages"], tools))
        turn = plan_turn(TEMPLATES[name], "", tools, request["choice"], request["format"])
        parse(turn, written(name))
        GUIDE.constraint(turn_grammar(turn))


with tempfile.TemporaryDirectory() as folder:
    save_tokenizer(folder)
    TEXT = folder_text(Path(folder))
GUIDE = Guide(TEXT.tokenizer, TEXT.tokenizer.pipeline.get_vocab_size(), TEXT.end_tokens)
COMPILED = {name: ChatTemplate({"default": source}, {}) for name, source in TEMPLATES.items()}

if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
