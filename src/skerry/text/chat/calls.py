"""Reads tool calls in any of the formats, and gives their arguments as JSON text."""

import io
import json
import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress

from skerry.text.chat.deltas import ToolCallDelta
from skerry.text.chat.formats import ARGUMENTS_KEYS, IGNORED_KEYS, CallFormat, Tags, parts
from skerry.text.chat.reader import Malformed, Reader, Sink, Step, escaped
from skerry.text.chat.schemas import JSON_TYPES, Schema, fits, parameter_types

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
        self._name, self._held = "", io.StringIO(newline="")
        self._announced = self._known_only = False
        self._unclosed = False  # whether a value has run to the end of the text, as any later one then would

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
        self._name, self._held = name, io.StringIO(newline="")
        try:
            yield from self._json_arguments()
            self._finish()
        except Malformed:
            self._abandon()
        return self.count > before

    def _abandon(self) -> None:
        self.broken |= self._announced
        self._announced, self._reader.at = False, self._kept

    def _call(self) -> Step[None]:
        reader, pattern = self._reader, parts(self._form.call)
        self._name, self._held = "", io.StringIO(newline="")
        for slot, literal in zip(["", *pattern[1::2]], pattern[::2], strict=True):
            if slot == "$object":
                yield from self._object()
            elif slot == "$arguments":
                tags = self._form.tags
                yield from self._parameters(tags, literal.split()[0]) if tags else self._json_arguments()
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
            elif key in ARGUMENTS_KEYS and not has_arguments:
                yield from self._json_arguments()
                has_arguments = True
            elif key in IGNORED_KEYS:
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
        inner.extend((yield from self._string()).strip())
        inner.ended = True
        pieces: list[str] = []
        yield from inner.json(pieces.append)
        if pieces[0] != "{" or inner.at < inner.length:
            raise Malformed
        self._add("".join(pieces))

    def _parameters(self, tags: Tags, call_end: str) -> Step[None]:
        reader = self._reader
        self._add("{")
        comma = ""
        while not (yield from reader.sees(call_end)):
            yield from reader.expect(tags.opening)
            key = (yield from reader.run(_KEY)).strip()
            types = yield from self._types(key, tags)
            if tags.before_string.endswith("\n"):
                yield from reader.take("\n")
            self._add(f'{comma}"{escaped(key)}": ')
            comma = ", "
            yield from self._value(types, tags.closing, (tags.opening, call_end))
        self._add("}")

    def _types(self, key: str, tags: Tags) -> Step[set[str]]:
        """Pass what stands between a key and its value. The value's types are as that says, or else the schema."""
        if tags.before_string == tags.before_json:
            yield from self._reader.expect(tags.before_string)
            return parameter_types(self._tools.get(self._name, {}), key)
        if (yield from self._reader.accept(tags.before_string)):
            return {"string"}
        yield from self._reader.expect(tags.before_json)
        return set(JSON_TYPES) - {"string"}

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
        cut_off = reader.ended and reader.at == reader.length
        if self._unclosed or (cut_off and types and "string" not in types):
            raise Malformed
        reader.at, pieces = resume, [reader.between(start, resume)]
        yield from self._bare_text(closing, followers, pieces.append)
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
        self._unclosed = True
        raise Malformed

    def _add(self, arguments: str) -> None:
        if self._announced:
            self._kept = self._reader.at
            if arguments:
                self._sink(ToolCallDelta(self.count - 1, None, None, arguments))
        else:
            self._held.write(arguments)
            if self._name and self._held.tell() > HELD_CHARACTERS:
                self._announce()

    def _announce(self) -> None:
        self._sink(ToolCallDelta(self.count, f"call_{secrets.token_hex(12)}", self._name, ""))
        self.count, self._announced = self.count + 1, True
        self._add(self._held.getvalue())

    def _finish(self) -> None:
        if not self._name:
            raise Malformed
        if not self._announced:
            self._announce()
        self._announced, self._kept = False, self._reader.at
