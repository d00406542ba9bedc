"""The paths and the text files that a user gives. `what` names one in messages, as in "the rule file"."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from skerry.errors import SkerryError

LONGEST_LINE = 1 << 24  # characters
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # bytes that are not UTF-8 are read as surrogates


def user_path(option: str, given: object) -> Path:
    """With `~` expanded, which a shell leaves alone in quotes and after `--option=`."""
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str):
        raise SkerryError(f"{option} must be a string or a path, not {type(given).__name__}.")
    if "\0" in text:
        raise SkerryError(f"{option} must be a path, which cannot hold a NUL character.")
    return Path(os.path.expanduser(text))  # noqa: PTH111  (Path's own raises on an unknown user)


def readable(name: str) -> str:
    """A name that is not UTF-8 holds surrogates, which can be neither stored nor drawn."""
    return name.encode(errors="replace").decode()


@contextmanager
def reading(path: Path | None, what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = " Check the path." if path else ""
        raise SkerryError(f"Cannot read {_named(path, what)}: {error.strerror or error}.{remedy}") from None


def read_lines(path: Path | None, what: str) -> Iterator[str]:
    """Of UTF-8 text, read once, so it may be a pipe. With no path it is standard input.

    A byte order mark is dropped, and every kind of line end becomes \\n. A line over `LONGEST_LINE` comes in pieces.
    """
    with (
        reading(path, what),
        open(path or 0, encoding="utf-8-sig", errors="surrogateescape", closefd=bool(path)) as file,
    ):
        number = 1
        for line in iter(partial(file.readline, LONGEST_LINE), ""):
            if wrong := _NOT_TEXT.search(line):
                cause = "it has a NUL byte, so it is" if wrong[0] == "\0" else "it is"
                raise SkerryError(
                    f"Cannot read {_named(path, what)}, line {number}: {cause} not UTF-8 text. "
                    "Save it as UTF-8, or convert it with iconv."
                )
            number += line.endswith("\n")
            yield line


def read_text(path: Path | None, what: str, most: int) -> str:
    """All that `read_lines` gives, which may be `most` characters."""
    text = next(passages(read_lines(path, what), most + 1), "")
    if len(text) > most:
        raise SkerryError(f"Cannot read {_named(path, what)}: it is longer than the limit of {most:,} characters.")
    return text


def passages(lines: Iterable[str], size: int) -> Iterator[str]:
    """Runs of at least `size` characters, and then the rest. Each ends with a line, unless that is itself longer."""
    held: list[str] = []
    length = 0
    for piece in (line[at : at + size] for line in lines for at in range(0, len(line), size)):
        held.append(piece)
        length += len(piece)
        if length >= size:
            yield "".join(held)
            held, length = [], 0
    if held:
        yield "".join(held)


def _named(path: Path | None, what: str) -> str:
    return f"{what} {path}" if path else f"{what} on standard input"
