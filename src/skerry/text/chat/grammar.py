"""Writes what a turn may be as a grammar in llguidance's dialect of Lark.

Its lexer is greedy and never goes back. So alternatives that start a turn are each one whole lexeme, which it follows
side by side, and the fixed text inside a call is one lexeme a character, which leaves every choice to the parser.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from skerry.errors import SkerryError
from skerry.text.chat.formats import (
    ARGUMENTS_KEYS,
    HARMONY_FINAL,
    HARMONY_NEXT,
    IGNORED_KEYS,
    CallFormat,
    Tags,
    bare_value,
    parts,
)
from skerry.text.chat.schemas import Schema, branches, reference_depth, resolve
from skerry.text.chat.turn import Turn

MAX_REFERENCE_DEPTH = 2**10  # llguidance follows references on the stack, and overflowing that ends the process
MAX_PATTERN_CHARACTERS = 2**12

_ANY = "/(?s:.*)/"
_SPACE = r"/\s*/"
_GAP = r"/[ \n]{0,2}/"
# With free white space, a weak model can write it for ever. With none, one that wants to indent writes "{}".
_LAYOUT = {"whitespace_pattern": r" |\n[ \t]{0,40}"}
_IDS = {"numbered": "/[0-9]{1,6}/", "nine characters": "/[A-Za-z0-9]{9}/"}
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf", "not", "if"}
_ACROSS_PARAMETERS = _COMBINING | {
    *("const", "enum", "dependencies", "dependentRequired", "dependentSchemas"),
    *("minProperties", "maxProperties", "patternProperties", "propertyNames"),
}


def turn_grammar(turn: Turn) -> str:
    return _Grammar(turn).text()


class _Grammar:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._names: dict[tuple[str, str], str] = {}
        self._channels = bool(turn.calls and turn.calls.channels)

    def text(self) -> str:
        turn, answers = self._turn, []
        if turn.choice != "required":
            answers.append(self._free_text() if turn.answer is None else self._json_answer(turn.answer))
        if turn.calls and turn.choice != "none":
            answers += self._calls(turn.calls)
        start = f"start: {self._reasoning()} ({' | '.join(answers)})"
        return "\n".join([start, *(f"{name}{options}: {body}" for (body, options), name in self._names.items())])

    def _rule(self, body: str, options: str = "") -> str:
        return self._names.setdefault((body, options), f"rule_{len(self._names)}")

    def _lexeme(self, body: str) -> str:
        return self._names.setdefault((f"({body})", ""), f"LEXEME_{len(self._names)}")

    def _fixed(self, text: str) -> str:
        return self._rule(" ".join(map(_quoted, text))) if text else ""

    def _json(self, schema: Schema) -> str:
        if reference_depth(schema) > MAX_REFERENCE_DEPTH:
            raise SkerryError(
                f"The JSON schema cannot be enforced (its references could lead more than {MAX_REFERENCE_DEPTH:,} "
                "levels deep). Leave out the definitions that it does not need."
            )
        return self._rule(f"%json {json.dumps(schema | {'x-guidance': _LAYOUT})}")

    def _reasoning(self) -> str:
        if (reasoning := self._turn.reasoning) is None:
            return ""
        opening = "" if self._turn.reasoning_open else f"{_GAP} {_quoted(reasoning.opening)}"
        block = self._rule(self._lexeme(f"{opening} {_ANY} {_quoted(reasoning.closing)}"), "[lazy]")
        block += f" {_quoted(HARMONY_NEXT)}" if self._channels else ""
        return block if self._turn.reasoning_open else f"({block})?"

    def _json_answer(self, schema: Schema) -> str:
        if self._channels:
            return f"{_quoted(HARMONY_FINAL)} {self._json(schema)}"
        # White space only parts the answer from reasoning.
        return (r"/\n{1,2}/? " if self._turn.reasoning else "") + self._json(schema)

    def _free_text(self) -> str:
        form = self._turn.calls
        if form is None or form.channels:
            return f"{_quoted(HARMONY_FINAL)} {self._lexeme(_without('<|channel|>'))}"
        return self._lexeme(f"{_without(*form.triggers)} {self._not_a_block()}")

    def _not_a_block(self) -> str:
        """Keeps text from starting as reasoning or a bare call does."""
        starts = [_quoted(self._turn.reasoning.opening)] if self._turn.reasoning else []
        if (form := self._turn.calls) and form.bare:
            marks = map(_quoted, form.opening.removeprefix(form.trigger) + "{")
            starts.append(
                f" {_SPACE} ".join([*marks, _one_of(map(json.dumps, ("name", *ARGUMENTS_KEYS, *IGNORED_KEYS)))])
            )
        return "".join(f" & ~({_SPACE} {start} {_ANY})" for start in starts)

    def _calls(self, form: CallFormat) -> list[str]:
        turn = self._turn
        lead, call = form.spelled_call.split("$name")
        choices = " | ".join(f"{self._fixed(name)} {self._after_name(form, call, name)}" for name in turn.tools)
        named = self._rule(choices)
        more = f"({self._fixed(form.separator + lead)} {named})*" if turn.parallel and form.parallel else ""
        rest = f"{named} {more} {self._fixed(form.closing)}"
        trigger = _quoted(form.trigger)
        if turn.choice == "auto" and turn.answer is None and not form.channels:
            head = self._rule(self._lexeme(f"({_ANY} {_one_of(form.triggers)}) {self._not_a_block()}"), "[lazy]")
        else:
            head = trigger if form.channels else self._lexeme(f"{_GAP} {trigger}")
        after_trigger = (form.opening + lead).removeprefix(form.trigger)
        starts = [f"{head} {self._fixed(after_trigger)}"]
        if form.bare and turn.answer is None:
            starts.append(_quoted(after_trigger))
        return [f"{start} {rest}" for start in starts]

    def _after_name(self, form: CallFormat, pattern: str, name: str) -> str:
        schema = self._turn.tools[name] if name in self._turn.strict else None
        if tags := form.tags:
            arguments = self._any_parameters(tags) if schema is None else self._parameters(tags, name, schema)
        else:
            arguments = self._json((schema or {}) | {"type": "object"})
        slots = {"$arguments": arguments, "$id": _IDS.get(form.ids, "")}
        return " ".join(slots[part] if part in slots else self._fixed(part) for part in parts(pattern))

    def _any_parameters(self, tags: Tags) -> str:
        middle = " | ".join(map(self._fixed, dict.fromkeys((tags.before_string, tags.before_json))))
        return rf'({self._fixed(tags.opening)} /[^<>"\n]+/ ({middle}) {self._bare_value([_ANY], tags.closing)})*'

    def _parameters(self, tags: Tags, name: str, root: Schema) -> str:
        schema = resolve(root, root)
        _refuse(name, schema.keys() & _ACROSS_PARAMETERS)
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not isinstance(properties, dict) or not isinstance(required, list):
            raise SkerryError(f"The tool {name!r} needs its properties as an object and required as a list.")
        others = {str(key): schema.get("additionalProperties", {}) for key in required if str(key) not in properties}
        rules = []
        for key, own in (properties | others).items():
            _refuse(name, [f"a parameter named {key!r}"] if re.search(r'[<>"\n]|^\s|\s$', key) else [])
            if own is not False or key in required:
                rule = f"({self._fixed(tags.opening)} {self._fixed(key)} {self._value(name, own, root, tags)})"
                rules.append(rule if key in required else f"{rule}?")
        return " ".join(rules)

    def _value(self, name: str, schema: Any, root: Schema, tags: Tags) -> str:
        """All that follows a key. Strings are written bare, and everything else as JSON."""
        options = branches(schema, root)
        if not any(option.get("type") == "string" for option in options):
            # Under a key of its own, the whole schema is still there for references to reach.
            whole = {"allOf": [schema], "$defs": {"root": root} if '"$ref"' in json.dumps(schema) else {}}
            return f"{self._fixed(tags.before_json)} {self._json(_moved(whole))} {self._fixed(tags.closing)}"
        texts: dict[str, list[str]] = {}  # by what stands before them
        for option in options:
            if option.get("type") == "string":
                texts.setdefault(tags.before_string, []).append(_string(name, option))
            elif "const" in option or option.get("type") == "null":
                texts.setdefault(tags.before_json, []).append(_quoted(bare_value(option.get("const"))))
        ways = (f"{self._fixed(middle)} {self._bare_value(values, tags.closing)}" for middle, values in texts.items())
        return f"({' | '.join(ways)})"

    def _bare_value(self, texts: list[str], closing: str) -> str:
        value = f"({' | '.join(texts)}) & {_without(closing.strip())}"
        return self._lexeme(f"({value}) {_quoted(closing)}")


def _string(name: str, schema: Schema) -> str:
    _refuse(name, schema.keys() & _COMBINING)
    least, most = schema.get("minLength", 0), schema.get("maxLength", "")
    _refuse(name, [] if re.fullmatch(r"\d+,\d*", f"{least},{most}") else ["a length that is not a whole number"])
    text = f"/(?s:.{{{least},{most}}})/"
    if "const" in schema:
        text += f" & {_quoted(schema['const'])}"
    if (pattern := schema.get("pattern")) is not None:
        _refuse(name, ["so long a pattern"] if len(str(pattern)) > MAX_PATTERN_CHARACTERS else [])
        # A schema's pattern is searched for, and a lexeme's must match whole.
        start, body, end = re.fullmatch(r"(?s)(\^?)(.*?)((?<!\\)\$)?", str(pattern)).groups()  # type: ignore[union-attr]
        body = re.sub(r"(?s)\\.|[/\n]", lambda at: {"/": r"\/", "\n": r"\n", r"\d": "[0-9]"}.get(at[0], at[0]), body)
        text += f" & ({'' if start else _ANY} /(?:{body})/ {'' if end else _ANY})"
    return f"({text})"


def _moved(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_moved(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value) for key, value in schema.items()}
    if isinstance(path := schema.get("$ref"), str) and path.startswith("#"):
        moved["$ref"] = f"#/$defs/root{path[1:]}"
    return moved


def _refuse(name: str, features: Iterable[str]) -> None:
    if listed := ", ".join(sorted(features)):
        raise SkerryError(
            f"The schema of the tool {name!r} cannot be enforced: this model writes each argument between tags, "
            f'where {listed} is not supported. Simplify the schema, or use tool_choice "auto" without strict.'
        )


def _without(*markers: str) -> str:
    return f"{_ANY} & ~({_ANY} {_one_of(markers)} {_ANY})"


def _one_of(texts: Iterable[str]) -> str:
    return f"({' | '.join(map(_quoted, texts))})"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
