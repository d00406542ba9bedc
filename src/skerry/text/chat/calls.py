"""Reads tool calls in any of the formats, and gives their arguments as JSON text."""

import json
import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress

from skerry.text.chat.deltas import ToolCallDelta
from skerry.text.chat.formats import CallFormat, parts
from skerry.text.chat.reader import Malformed, Reader, Sink, Step, escaped
from skerry.text.chat.schemas import Schema, fits, parameter_types

# A delta cannot be taken back. So a call is held until it is whole, and can still turn out to be text, unless its
# arguments pass this many characters.
HELD_CHARACTERS = 64

_NAME = re.compile(r"[\w.:/-]*")
_KEY = re.compile(r'[^<>"\n]*')
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them in a model's history


class CallReader:
    def __init__(
        self, reader: Reader, form: CallFormat, tools: Mapping[str, Schema], sink: Callable[[ToolCallDelta], None]
    ) -> None:
        self._reader, self._form, self._tools, self._sink = reader, form, tools, sink
        self.count = 0  # of calls begun
        self.broken = False  # whether one of them was never finished
        self._kept = 0  # where the text starts that no delta stands for
        self._name = self._held = ""
        self._announced = self._known_only = False

    def section(self, trigger: str) -> Step[bool]:
        """Read a run of calls that starts with `trigger`, and say if there was one. Anything else is left unread.

        With no trigger to mark it, only a tool's name tells a call from other JSON.
        """
        reader, form = self._reader, self._form
        self._kept, self._known_only, before = reader.at, not trigger, self.count
        try:
            yield from reader.expect(form.opening.replace(form.trigger, trigger))
            yield from self._call()
            while form.closing and not (yield from reader.accept(form.closing)):
                yield from reader.accept(form.separator)
                yield from self._call()
        except Malformed:
            self._abandon()
        return self.count > before

    def arguments_of(self, name: str) -> Step[bool]:
        """Read a call whose name came in a header."""
        self._kept, before = self._reader.at, self.count
        self._name, self._held = name, ""
        try:
            yield from self._json_arguments()
            self._finish()
        except Malformed:
            self._abandon()
        return self.count > before

    def _abandon(self) -> None:
        if self._announced:
            self.broken, self._announced = True, False
        else:
            self._reader.at = self._kept

    def _call(self) -> Step[None]:
        reader, pattern = self._reader, parts(self._form.call)
        self._name = self._held = ""
        for slot, literal in zip(["", *pattern[1::2]], pattern[::2], strict=True):
            if slot == "$object":
                yield from self._object()
            elif slot == "$arguments":
                yield from self._parameters(literal.split()[0]) if self._form.parameter else self._json_arguments()
                self._finish()
            elif slot:
                yield from reader.run()
                word = yield from reader.run(_NAME)
                if literal.startswith(":") and ":" in word:
                    reader.at -= len(word) - word.rindex(":")
                    word = word[: word.rindex(":")]
                self._name = word if slot == "$name" else self._name
            yield from reader.expect(literal)
        self._kept = reader.at

    def _object(self) -> Step[None]:
        """The name and the arguments may come in either order, among other members."""
        reader, has_arguments, finished = self._reader, False, False
        yield from reader.expect("{")
        while True:
            key = yield from self._string()
            yield from reader.expect(":")
            if key == "name" and not self._name:
                self._name = yield from self._string()
                if self._known_only and self._name not in self._tools:
                    raise Malformed
            elif key in ("arguments", "parameters") and not has_arguments:
                yield from self._json_arguments()
                has_arguments = True
            elif key in ("id", "type"):
                yield from self._string()
            else:
                raise Malformed
            if self._name and has_arguments and not finished:
                self._finish()
                finished = True
            if not (yield from reader.accept(",")):
                break
        yield from reader.expect("}")
        if not finished:
            self._add("{}")
            self._finish()
        self._kept = reader.at

    def _string(self) -> Step[str]:
        pieces: list[str] = []
        if not (yield from self._reader.sees('"')):
            raise Malformed
        yield from self._reader.run()
        yield from self._reader.json(pieces.append)
        text: str = json.loads("".join(pieces))
        if re.search("[\ud800-\udfff]", text):
            raise Malformed
        return text

    def _json_arguments(self) -> Step[None]:
        yield from self._reader.run()
        if (yield from self._reader.peek()) == "{":
            yield from self._reader.json(self._add)
            return
        inner = Reader()  # some models write the object inside a string, as OpenAI's API does
        inner.text, inner.ended = (yield from self._string()).strip(), True
        pieces: list[str] = []
        yield from inner.json(pieces.append)
        if pieces[0] != "{" or inner.at < len(inner.text):
            raise Malformed
        self._add("".join(pieces))

    def _parameters(self, call_end: str) -> Step[None]:
        reader = self._reader
        opening, _, middle, _, closing = parts(self._form.parameter)
        self._add("{")
        comma = ""
        while not (yield from reader.sees(call_end)):
            yield from reader.expect(opening)
            key = (yield from reader.run(_KEY)).strip()
            yield from reader.expect(middle)
            if middle.endswith("\n"):
                yield from reader.take("\n")
            self._add(f'{comma}"{escaped(key)}": ')
            comma = ", "
            yield from self._value(parameter_types(self._tools.get(self._name, {}), key), closing, (opening, call_end))
        self._add("}")

    def _value(self, types: set[str], closing: str, followers: tuple[str, str]) -> Step[None]:
        reader, start = self._reader, self._reader.at
        if types == {"string"}:
            self._add('"')
            yield from self._bare_text(closing, followers, lambda text: self._add(escaped(text)))
            self._add('"')
            return
        pieces: list[str] = []
        resume = start
        with suppress(Malformed):
            yield from reader.run()
            yield from reader.json(pieces.append)
            if pieces[0] in ("{", "["):  # whatever follows, a closing tag in one of its strings is not the end
                resume = reader.at
            yield from reader.expect(closing)
            if fits("".join(pieces), types):
                self._add("".join(pieces))
                return
        cut_off = reader.ended and reader.at == len(reader.text)
        reader.at, pieces = resume, [reader.text[start:resume]]
        try:
            if cut_off and types and "string" not in types:
                raise Malformed
            yield from self._bare_text(closing, followers, pieces.append)
        except Malformed:
            reader.at = start
            raise
        text = "".join(pieces)
        word = _PYTHON_WORDS.get(text.strip())
        self._add(word if word and types and fits(word, types) else f'"{escaped(text)}"')

    def _bare_text(self, closing: str, followers: tuple[str, str], sink: Sink) -> Step[None]:
        """Nothing is escaped here, so a closing tag counts only if another parameter or the call's end follows."""
        reader = self._reader
        while marker := (yield from reader.until((closing.rstrip(), closing.strip()), sink)):
            reader.at += len(marker)
            for follower in followers:
                if (yield from reader.sees(follower)):
                    return
            sink(marker)
        raise Malformed

    def _add(self, arguments: str) -> None:
        if not self._announced:
            self._held += arguments
            if self._name and len(self._held) > HELD_CHARACTERS:
                self._announce()
        elif arguments:
            self._sink(ToolCallDelta(self.count - 1, None, None, arguments))

    def _announce(self) -> None:
        self._sink(ToolCallDelta(self.count, f"call_{secrets.token_hex(12)}", self._name, ""))
        self.count, self._announced = self.count + 1, True
        self._add(self._held)

    def _finish(self) -> None:
        if not self._name:
            raise Malformed
        if not self._announced:
            self._announce()
        self._announced, self._kept = False, self._reader.at
