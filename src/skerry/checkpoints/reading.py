"""What every reader needs: opening an untrusted file, and checking the tensors that its header describes."""

import json
import mmap
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from skerry.checkpoints.checkpoint import StoredTensor, stamp_of, unreadable
from skerry.errors import SkerryError

MAX_HEADER_BYTES = 128 << 20  # the largest published vocabularies take about a tenth of this
_MAX_JSON_MARKS = 1 << 22  # each can cost a Python object. An index takes two for a tensor, and a header a dozen
_LONGEST_QUOTE = 400


def printable(text: str) -> str:
    """For a message that quotes a file, which may hold megabytes of a terminal's escape codes."""
    if len(text) > _LONGEST_QUOTE:
        text = f"{text[: _LONGEST_QUOTE // 2]} ... {text[-_LONGEST_QUOTE // 2 :]}"
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def damaged(path: Path, cause: str) -> SkerryError:
    return SkerryError(f"{path} is damaged: {printable(cause)}. Download or convert it again.")


def truncated(path: Path, cause: str) -> SkerryError:
    return SkerryError(f"{path} is truncated or damaged: {printable(cause)}. Download or convert it again.")


def mismatched(path: Path, cause: str) -> SkerryError:
    """For sound files whose tensors are not those that the model needs."""
    return SkerryError(
        f"{path}: {printable(cause)}. The checkpoint is damaged or is a variant that Skerry does not run; "
        "download or convert it again."
    )


def _refuse_stand_ins(path: Path, start: bytes) -> None:
    """Name the things that a failed download leaves in a file's place."""
    if start.startswith(b"version https://git-lfs"):
        raise SkerryError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")
    if start.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        raise SkerryError(
            f"{path} is an HTML or XML page, not a model file. Download it again from the file's direct link."
        )


@contextmanager
def mapped(path: Path) -> Iterator[mmap.mmap]:
    """The whole file, read-only, for as long as its header is being parsed."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would block
            raise SkerryError(f"{path} is not a regular file.")
        if not status.st_size:
            raise truncated(path, "it is empty")
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise unreadable(path, error) from None
    with data:
        _refuse_stand_ins(path, data[:256])
        yield data


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"{key!r} appears twice")
        members[key] = value
    return members


def parse_json(path: Path, text: bytes, unique_keys: bool = False) -> dict[str, Any]:
    if sum(map(text.count, b",:[{")) > _MAX_JSON_MARKS:
        raise damaged(path, f"its JSON passes the limit of {_MAX_JSON_MARKS:,} commas, colons and opening brackets")
    try:
        value = json.loads(text, object_pairs_hook=_without_duplicates if unique_keys else None)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it does not hold valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise damaged(path, "its JSON is not an object")
    return value


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The object in a JSON file."""
    path = Path(path)
    with mapped(path) as data:
        if len(data) > MAX_HEADER_BYTES:
            raise SkerryError(f"{path} is too large: JSON files are limited to {MAX_HEADER_BYTES >> 20} MiB.")
        return parse_json(path, data[:])


def checked_extents(path: Path, tensors: list[StoredTensor]) -> list[StoredTensor]:
    """The tensors of one file, known to lie inside it and apart from each other, and tied to it as it is now."""
    status, end, previous = path.stat(), 0, ""
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes)):
        if tensor.offset < end:
            raise damaged(tensor.path, f"tensors {previous!r} and {tensor.name!r} overlap")
        end, previous = tensor.offset + tensor.nbytes, tensor.name
        if end > status.st_size:
            raise truncated(tensor.path, f"it has {status.st_size:,} bytes, but tensor {previous!r} ends at {end:,}")
    return [replace(tensor, stamp=stamp_of(status)) for tensor in tensors]


def add_shard(tensors: dict[str, StoredTensor], shard: Iterable[StoredTensor]) -> None:
    for tensor in shard:
        if tensor.name in tensors:
            raise damaged(tensor.path, f"tensor {tensor.name!r} is also in {tensors[tensor.name].path.name}")
        tensors[tensor.name] = tensor


def without_empty(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Both kinds of file allow a tensor with no elements, such as a shared expert of width 0."""
    return {name: tensor for name, tensor in tensors.items() if tensor.nbytes}
