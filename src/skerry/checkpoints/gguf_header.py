"""A bounds-checked parser for the header of one GGUF file. The `gguf` package's reader takes seconds to do this."""

import mmap
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from types import MappingProxyType
from typing import Any, overload

import numpy as np

from skerry.checkpoints.checkpoint import StoredTensor
from skerry.checkpoints.reading import MAX_HEADER_BYTES, checked_extents, damaged, mapped, printable, truncated
from skerry.errors import SkerryError
from skerry.formats import GGUF_FORMATS, GGUF_TYPES, Format

ALIGNMENT_KEY = "general.alignment"
_DEFAULT_ALIGNMENT = 32
_MAX_DIMENSIONS = 4
_MAX_ENTRIES = 1 << 17  # keys or tensors in one file
_MAX_STRINGS = 1 << 22  # in one array
_FIRST_FETCH = 1 << 20

Fetch = Callable[[int, int], bytes]  # from a start to a stop, or to the end of the file if that comes first

# These numbers repeat the `gguf` package's, which takes 50 ms to import. A test holds the two together.
_UINT32, _STRING, _ARRAY, _UINT64 = 4, 8, 9, 10
_NUMBERS = MappingProxyType(
    {kind: struct.Struct(f"<{code}") for kind, code in enumerate("BbHhIif?..Qqd") if code != "."}
)


class StringArray(Sequence[str]):
    """An array of strings that is decoded when it is first used."""

    def __init__(self, stored: bytes, count: int) -> None:
        self._stored, self._count = stored, count

    def encoded(self) -> list[bytes]:
        """The strings as the file has them, which in some vocabularies is not valid UTF-8."""
        stored, length_at = self._stored, _NUMBERS[_UINT64].unpack_from
        strings, end = [], 0
        for _ in range(self._count):
            start = end + 8
            end = start + length_at(stored, end)[0]
            strings.append(stored[start:end])
        return strings

    @cached_property
    def _strings(self) -> list[str]:
        return list(self)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        return (string.decode(errors="replace") for string in self.encoded())  # not kept: merges are read only once

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        return self._strings[index]

    def __repr__(self) -> str:
        return f"<{self._count} strings>"


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    types: dict[str, tuple[int, int | None]]  # each key's stored type and, for an array, its elements' type
    tensors: list[StoredTensor]


class _Cursor:
    """Reads values in order, and never past the file's end. `fetch` gives what `data` lacks of a remote file."""

    def __init__(self, path: Path, data: mmap.mmap | bytearray, fetch: Fetch | None = None) -> None:
        self.path, self.data, self.at, self._fetch = path, data, 0, fetch

    def extend(self, end: int) -> bool:
        """Fetches up to `end` and well beyond, if there is more to fetch. Says whether `data` has grown."""
        have = len(self.data)
        if self._fetch and isinstance(self.data, bytearray) and have < end <= MAX_HEADER_BYTES:
            self.data += self._fetch(have, max(end, 2 * have, _FIRST_FETCH))
        return len(self.data) > have

    def require(self, size: int) -> None:
        end = self.at + size
        if end > len(self.data) and not (self.extend(end) and end <= len(self.data)):
            raise truncated(self.path, f"it has {len(self.data):,} bytes, but its header needs {end:,} or more")
        if end > MAX_HEADER_BYTES:
            raise damaged(self.path, f"its header passes the limit of {MAX_HEADER_BYTES >> 20} MiB")

    def take(self, size: int) -> bytes:
        self.require(size)
        self.at += size
        return bytes(self.data[self.at - size : self.at])

    def layout(self, kind: int) -> struct.Struct:
        if kind not in _NUMBERS:
            what = "an array of arrays" if kind == _ARRAY else f"a value of unknown type {kind}"
            raise damaged(self.path, f"its metadata has {what}")
        return _NUMBERS[kind]

    def number(self, kind: int) -> Any:
        layout = self.layout(kind)
        return layout.unpack(self.take(layout.size))[0]

    def count(self, what: str, limit: int) -> int:
        count: int = self.number(_UINT64)
        if count > limit:
            raise damaged(self.path, f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def string(self) -> str:
        return self.take(self.number(_UINT64)).decode(errors="replace")

    def strings(self) -> StringArray:
        count = self.count("strings in an array", _MAX_STRINGS)
        self.require(8 * count)
        data, end, length_at = self.data, self.at, _NUMBERS[_UINT64].unpack_from
        for _ in range(count):  # most of the time to open a file goes here, so the bounds check is struct's own
            try:
                end += 8 + length_at(data, end)[0]
            except (struct.error, OverflowError):
                self.require(end + 8 - self.at)
                end += 8 + length_at(data, end)[0]
        return StringArray(self.take(end - self.at), count)

    def value(self) -> tuple[Any, tuple[int, int | None]]:
        kind = self.number(_UINT32)
        if kind != _ARRAY:
            return self.string() if kind == _STRING else self.number(kind), (kind, None)
        element = self.number(_UINT32)
        if element == _STRING:
            return self.strings(), (kind, element)
        layout = self.layout(element)
        return np.frombuffer(self.take(self.number(_UINT64) * layout.size), layout.format), (kind, element)


def _check_version(cursor: _Cursor) -> None:
    if cursor.take(4) != b"GGUF":
        raise SkerryError(f"{cursor.path} is not a GGUF file. Give a GGUF file, a Hugging Face folder or a hub id.")
    version = cursor.number(_UINT32)
    if version in (2 << 24, 3 << 24):
        raise SkerryError(f"{cursor.path} is a big-endian GGUF file. Use the model's little-endian file.")
    if version not in (2, 3):
        raise SkerryError(
            f"{cursor.path} is GGUF version {version}, and only versions 2 and 3 are supported. Convert it again."
        )


def _format(path: Path, name: str, kind: int) -> Format:
    if kind in GGUF_TYPES:
        return GGUF_TYPES[kind]
    import gguf

    known = {member.value: member.name for member in gguf.GGMLQuantizationType}
    raise SkerryError(
        f"{path} stores tensor {printable(repr(name))} as {known.get(kind, f'unknown type {kind}')}, "
        f"which is not supported. Use a file with only these formats: {', '.join(GGUF_FORMATS)}."
    )


def _tensors(cursor: _Cursor, count: int, alignment: int) -> list[StoredTensor]:
    path = cursor.path
    entries: dict[str, tuple[Format, tuple[int, ...], int]] = {}
    for _ in range(count):
        name, dimensions = cursor.string(), cursor.number(_UINT32)
        if name in entries:
            raise damaged(path, f"tensor {name!r} appears twice")
        if dimensions > _MAX_DIMENSIONS:
            raise damaged(path, f"tensor {name!r} has {dimensions} dimensions, and GGUF allows {_MAX_DIMENSIONS}")
        *innermost_first, kind, offset = struct.unpack(f"<{dimensions}QIQ", cursor.take(8 * dimensions + 12))
        if offset % alignment:
            raise damaged(path, f"tensor {name!r} is not aligned to {alignment} bytes")
        format, shape = _format(path, name, kind), tuple(reversed(innermost_first)) or (1,)
        if shape[-1] % format.block:
            raise damaged(path, f"tensor {name!r} has rows of {shape[-1]}, and {format.name} blocks of {format.block}")
        entries[name] = format, shape, offset
    start = cursor.at + -cursor.at % alignment
    tensors = [StoredTensor(name, format, shape, path, start + at) for name, (format, shape, at) in entries.items()]
    _check_no_gaps(tensors, alignment)
    return tensors


def _check_no_gaps(tensors: list[StoredTensor], alignment: int) -> None:
    """No size is stored, so only a gap shows that a tensor's type number means something else to its writer."""
    for tensor, following in pairwise(sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes))):
        if (room := following.offset - tensor.offset) >= tensor.nbytes + alignment:
            needs = f"{tensor.format.name} {list(tensor.shape)} takes {tensor.nbytes:,}"
            raise damaged(tensor.path, f"tensor {tensor.name!r} has {room:,} bytes, but {needs}")


def _parse(cursor: _Cursor) -> Header:
    _check_version(cursor)
    tensor_count, key_count = cursor.count("tensors", _MAX_ENTRIES), cursor.count("metadata keys", _MAX_ENTRIES)
    metadata, types = {}, {}
    for _ in range(key_count):
        key = cursor.string()
        if key in metadata:
            raise damaged(cursor.path, f"the metadata key {key!r} appears twice")
        metadata[key], types[key] = cursor.value()
    alignment = metadata.get(ALIGNMENT_KEY, _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise damaged(cursor.path, f"{ALIGNMENT_KEY} is not a power of two")
    return Header(metadata, types, _tensors(cursor, tensor_count, alignment))


def read_header(path: Path) -> Header:
    with mapped(path) as data:
        header = _parse(_Cursor(path, data))
        return replace(header, tensors=checked_extents(path, header.tensors))


def fetch_metadata(name: str, fetch: Fetch) -> dict[str, Any]:
    """The metadata of a file that is elsewhere, once its whole header is known to be one that Skerry can read."""
    return _parse(_Cursor(Path(name), bytearray(), fetch)).metadata
