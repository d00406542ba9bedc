"""Reads a calibration file, of plain text or JSON Lines, as documents in a random order."""

import heapq
import json
import re
from collections.abc import Iterable
from itertools import chain, dropwhile
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from skerry.errors import SkerryError
from skerry.text.messages import Message, function_of, prepare_messages, prepare_tools
from skerry.user_files import LONGEST_LINE, passages, read_lines

_PASSAGE = 4096  # characters of a long text that stay together, which is about two sequences
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_RECORD = re.compile(r'\s*\{(.*,)?\s*"(text|messages)"\s*:')
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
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
_Numbered = tuple[int, str]  # a text and its place in the file


def default_files() -> list[Path]:
    """One for each kind of text."""
    return sorted(Path(__file__).with_name("texts").glob("*.jsonl"))


def read_documents(path: Path, characters: int, random: Random) -> list[Document]:
    """All of a file, or a fair sample of about `characters` if it is longer. It is read once, so it may be a pipe."""
    lines = dropwhile(lambda line: line[1].isspace(), enumerate(read_lines(path, "the calibration file"), 1))
    if (first := next(lines, None)) is None:
        raise SkerryError(f"The calibration file {path} is empty. Give one with text, or leave it out.")
    lines_from_first = chain([first], lines)
    documents: list[Document] = []
    if path.suffix.lower() in _JSON_SUFFIXES or _RECORD.match(first[1]):
        for number, line in _sample(lines_from_first, characters, random):
            try:
                documents += _parse(line)
            except SkerryError as error:
                raise SkerryError(f"{path}, line {number}: {error}") from None
    else:
        texts = passages((line for _, line in lines_from_first), _PASSAGE)
        documents += [text.rstrip() for _, text in _sample(enumerate(texts), characters, random)]
    random.shuffle(documents)
    return documents


def _sample(texts: Iterable[_Numbered], characters: int, random: Random) -> list[_Numbered]:
    """Each text draws a lot, and those with the highest stay, in the file's order."""
    kept: list[tuple[float, int, str]] = []
    size = 0
    for number, text in texts:
        if not text.isspace():
            heapq.heappush(kept, (random.random(), number, text))
            size += len(text)
            while size - len(kept[0][-1]) >= characters:
                size -= len(heapq.heappop(kept)[-1])
    return sorted((number, text) for _, number, text in kept)


def _parse(line: str) -> list[Document]:
    if len(line) >= LONGEST_LINE:
        raise SkerryError(f"The line has more than {LONGEST_LINE:,} characters. Split it into several records.")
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
    lines = record["text"].splitlines(keepends=True)
    return [passage.rstrip() for passage in passages(lines, _PASSAGE) if not passage.isspace()]
