"""Reads a calibration file, of plain text or JSON Lines, as documents in a random order."""

import heapq
import io
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from skerry.errors import SkerryError
from skerry.text.messages import Message, function_of, prepare_messages, prepare_tools

_PASSAGE = 4096  # characters of a long text that stay together, which is about two sequences
_LONGEST_LINE = 1 << 24
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_RECORD = re.compile(r'\s*\{(.*,)?\s*"(text|messages)"\s*:')
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # bytes that are not UTF-8 are read as surrogates
_FORM = (
    'Each line must be one object, such as {"text": "..."} or {"messages": [{"role": "user", "content": "..."}]}. '
    "`jq -c '.[]'` turns a JSON list into such lines."
)


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None

    def as_text(self) -> str:
        """For a model whose template cannot show it."""
        lines = [json.dumps(function_of(tool), ensure_ascii=False) for tool in self.tools or ()]
        for message in self.messages:
            calls = [json.dumps(function_of(call), ensure_ascii=False) for call in message.get("tool_calls", ())]
            parts = [str(message.get("reasoning_content", "")), message.get("content", ""), *calls]
            lines.append(f"{message['role'].capitalize()}: " + "\n".join(filter(None, parts)))
        return "\n\n".join(lines)


Document = str | Chat
_Numbered = tuple[int, str]  # a text and the line on which it starts


def default_files() -> list[Path]:
    """One for each kind of text."""
    return sorted(Path(__file__).with_name("texts").glob("*.jsonl"))


def read_documents(path: Path, characters: int, random: Random) -> list[Document]:
    """All of a file, or a fair sample of about `characters` if it is longer. It is read once, so it may be a pipe."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            lines = _lines(file, path)
            first = next((line for line in lines if line[1].strip()), None)
            if first is None:
                raise SkerryError(f"The calibration file {path} is empty. Give one with text, or leave it out.")
            are_records = path.suffix.lower() in _JSON_SUFFIXES or _RECORD.match(first[1])
            lines = chain([first], lines)
            sample = _sample(lines if are_records else _passages(lines), characters, random)
    except OSError as error:
        raise SkerryError(f"Cannot read the calibration file {path}: {error.strerror}. Check the path.") from None
    documents: list[Document] = []
    for number, text in sample:
        try:
            documents += _parse(text) if are_records else [text.rstrip()]
        except SkerryError as error:
            raise SkerryError(f"{path}, line {number}: {error}") from None
    random.shuffle(documents)
    return documents


def _lines(file: io.TextIOBase, path: Path) -> Iterator[_Numbered]:
    for number, line in enumerate(iter(partial(file.readline, _LONGEST_LINE), ""), 1):
        if "\0" in line or (not line.isascii() and _HALF_CHARACTER.search(line)):
            cause = "has a NUL byte, so it is not" if "\0" in line else "is not"
            raise SkerryError(
                f"{path}, line {number}: This {cause} UTF-8 text. Calibration takes UTF-8 text or JSON Lines "
                "(convert other encodings with iconv), or an importance matrix."
            )
        yield number, line


def _passages(lines: Iterable[_Numbered]) -> Iterator[_Numbered]:
    """Passages end with a line, unless a line is itself longer than a passage."""
    held: list[str] = []
    start = size = 0
    for number, line in lines:
        for at in range(0, len(line), _PASSAGE):
            start = start if held else number
            held.append(line[at : at + _PASSAGE])
            size += len(held[-1])
            if size >= _PASSAGE:
                yield start, "".join(held)
                held, size = [], 0
    yield start, "".join(held)


def _sample(texts: Iterable[_Numbered], characters: int, random: Random) -> list[_Numbered]:
    """Each text draws a lot, and those with the highest stay, in the file's order."""
    kept: list[tuple[float, int, _Numbered]] = []
    size = 0
    for index, numbered in enumerate(texts):
        if numbered[1].strip():
            heapq.heappush(kept, (random.random(), index, numbered))
            size += len(numbered[1])
            while size - len(kept[0][2][1]) >= characters:
                size -= len(heapq.heappop(kept)[2][1])
    return [numbered for _, _, numbered in sorted(kept, key=lambda entry: entry[1])]


def _parse(line: str) -> list[Document]:
    if len(line) >= _LONGEST_LINE:
        raise SkerryError(f"The line has more than {_LONGEST_LINE:,} characters. Split it into several records.")
    try:
        record = json.loads(line)
        if _HALF_CHARACTER.search(json.dumps(record, ensure_ascii=False)):
            raise SkerryError("A \\u escape gives half of a character. Remove it.")
        return _documents_of(record)
    except json.JSONDecodeError as error:
        raise SkerryError(
            f"Not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}). {_FORM}"
        ) from None
    except (RecursionError, ValueError):
        raise SkerryError(f"The JSON is nested too deeply or has too long a number. {_FORM}") from None


def _documents_of(record: Any) -> list[Document]:
    if not isinstance(record, dict):
        raise SkerryError(f"This is not a JSON object. {_FORM}")
    if record.get("messages") is not None:
        tools = record.get("tools") or None
        tools = json.loads(tools) if isinstance(tools, str) else tools  # as data sets on the hub keep them
        return [Chat(prepare_messages(record["messages"], str), prepare_tools(tools or None, str))]
    if "text" not in record:
        found = ", ".join(map(json.dumps, list(record)[:8])) or "no keys"
        raise SkerryError(f'The record has neither "text" nor "messages"; it has {found}. {_FORM}')
    if not isinstance(record["text"], str):
        raise SkerryError(f'"text" must be a string. {_FORM}')
    passages = _passages(enumerate(record["text"].splitlines(keepends=True)))
    return [passage.rstrip() for _, passage in passages if passage.strip()]
