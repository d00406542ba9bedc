"""Reads text that is still arriving.

A step is a generator that yields whenever it cannot decide without more text. So a parser made of steps reads like
one for a whole text, and its result cannot depend on how the text was cut up.
"""

import io
import json
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

Result = TypeVar("Result")
Step = Generator[None, None, Result]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_JSON_SPACE = re.compile(r"[ \t\r\n]*")
_JSON_PLAIN = re.compile(r'[^"\\\x00-\x1f]*')
_JSON_WORD = re.compile(r"[\w.+-]*")
_JSON_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_JSON_ESCAPE = re.compile(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})')
_DEEPEST = 100
_WINDOW = 256  # characters looked at in one go, so that no step copies all the rest. Longer than any marker


class Malformed(Exception):
    """The text is not what the step reads, or ends too soon."""


class Reader:
    """`at` is the position in the text. A step may set it back."""

    def __init__(self) -> None:
        self._text = io.StringIO(newline="")  # unlike a str, it grows without being copied
        self.at, self.length, self.ended = 0, 0, False

    def extend(self, text: str) -> None:
        self._text.seek(self.length)
        self.length += self._text.write(text)

    def between(self, start: int, end: int) -> str:
        self._text.seek(start)
        return self._text.read(end - start)

    def peek(self, count: int = 1) -> Step[str]:
        """The next characters, or fewer at the end."""
        while self.length < self.at + count and not self.ended:
            yield
        return self.between(self.at, self.at + count)

    def take(self, literal: str) -> Step[bool]:
        """Pass `literal` if it comes next."""
        while (coming := self.between(self.at, self.at + len(literal))) != literal:
            if self.ended or not literal.startswith(coming):
                return False
            yield
        self.at += len(literal)
        return True

    def run(self, characters: re.Pattern[str] = _SPACE, sink: Sink = len) -> Step[str]:
        """Pass a run of one class of characters."""
        start = self.at
        while (yield from self.peek()):
            found = characters.match(self.between(self.at, self.at + _WINDOW))
            if not found or not found[0]:
                break
            self.at += found.end()
            sink(found[0])
        return self.between(start, self.at)

    def accept(self, literal: str) -> Step[bool]:
        """`take`, with any white space or none before each of the literal's words and markers."""
        start = self.at
        for word in re.findall(r"[^\s>\]]*[>\]]|[^\s>\]]+", literal):
            yield from self.run()
            if not (yield from self.take(word)):
                self.at = start
                return False
        return True

    def sees(self, literal: str) -> Step[bool]:
        start = self.at
        found = yield from self.accept(literal)
        self.at = start
        return found

    def expect(self, literal: str) -> Step[None]:
        if not (yield from self.accept(literal)):
            raise Malformed

    def until(self, markers: Sequence[str], sink: Sink, trim: bool = False) -> Step[str]:
        """Give `sink` the text up to the first marker, and return that, or "" at the end. The marker is not passed.

        With `trim`, nor is the white space before it.
        """
        searched = self.at
        while True:
            window = self.between(searched, searched + _WINDOW)
            caught_up = searched + len(window) == self.length
            last = caught_up and self.ended
            end, found = min(((window.find(m), m) for m in markers if m in window), default=(len(window), ""))
            if not last and (doubt := _first_unfinished(window, markers)) < end:
                end, found = doubt, ""
            trimmed = trim and (found or not last)
            certain = len(window[:end].rstrip()) if trimmed else end
            if certain or not trimmed:
                start, self.at = self.at, searched + certain
                sink(self.between(start, self.at))
            if found or last:
                return found
            searched += end
            if caught_up:
                yield

    def json(self, sink: Sink, depth: int = 0) -> Step[None]:
        """Pass one JSON value. What `sink` has been given is always the start of a valid one."""
        first = yield from self.peek()
        if first == '"':
            yield from self._json_string(sink)
        elif first in ("{", "[") and depth < _DEEPEST:
            yield from self._json_members("}" if first == "{" else "]", sink, depth)
        else:
            start = self.at
            if not _JSON_SCALAR.fullmatch(word := (yield from self.run(_JSON_WORD))):
                self.at = start
                raise Malformed
            sink(word)

    def _json_members(self, closing: str, sink: Sink, depth: int) -> Step[None]:
        yield from self._json_mark("{[", sink)
        yield from self.run(_JSON_SPACE, sink)
        if (yield from self.peek()) == closing:
            yield from self._json_mark(closing, sink)
            return
        while True:
            if closing == "}":
                yield from self._json_string(sink)
                yield from self._json_mark(":", sink)
            yield from self.run(_JSON_SPACE, sink)
            yield from self.json(sink, depth + 1)
            if (yield from self._json_mark("," + closing, sink)) == closing:
                return

    def _json_mark(self, allowed: str, sink: Sink) -> Step[str]:
        yield from self.run(_JSON_SPACE, sink)
        mark = yield from self.peek()
        if not mark or mark not in allowed:
            raise Malformed
        self.at += 1
        sink(mark)
        return mark

    def _json_string(self, sink: Sink) -> Step[None]:
        yield from self._json_mark('"', sink)
        while True:
            yield from self.run(_JSON_PLAIN, sink)
            found = yield from self.peek()
            if found == "\\":
                found = yield from self.peek(6 if (yield from self.peek(2)) == "\\u" else 2)
            if not found or (found[0] == "\\" and not _JSON_ESCAPE.fullmatch(found)):
                raise Malformed
            self.at += len(found)
            sink(escaped(found) if found < " " else found)  # models often leave a line break unescaped
            if found == '"':
                return


def escaped(text: str) -> str:
    """Text as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _first_unfinished(text: str, markers: Sequence[str]) -> int:
    """Where a marker may have begun that the end of the text cuts short."""
    for start in range(max(0, len(text) - max(map(len, markers), default=0)), len(text)):
        if any(len(text) - start < len(mark) and mark.startswith(text[start:]) for mark in markers):
            return start
    return len(text)
