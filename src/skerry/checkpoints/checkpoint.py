"""A checkpoint once its headers are read: metadata, and where each tensor lies."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any, Literal

import numpy as np

from skerry.errors import SkerryError
from skerry.formats import FloatFormat, Format, row_bytes
from skerry.machine import read_ahead

Stamp = tuple[int, int]


def stamp_of(status: os.stat_result) -> Stamp:
    """Tells a file from a later one of the same name. Inode numbers are left out: some network mounts vary them."""
    return status.st_size, status.st_mtime_ns


def changed(path: Path) -> SkerryError:
    return SkerryError(f"{path} changed while it was in use. Load it again once it is written.")


def unreadable(path: Path, error: OSError) -> SkerryError:
    remedy = " It was deleted while in use, so load the model again." if isinstance(error, FileNotFoundError) else ""
    return SkerryError(f"Cannot read {path}: {error.strerror}.{remedy}")


@dataclass(frozen=True)
class RawType(FloatFormat):
    """Integers or 8-bit floats that are no weight by themselves: codes, zero points, indices. No kernel takes them."""


@dataclass(frozen=True)
class StoredTensor:
    """A run of bytes in a file. Its reader has checked that the file holds all of them."""

    name: str  # as the file names it
    format: Format
    shape: tuple[int, ...]  # outermost first, as NumPy orders it
    path: Path
    offset: int
    stamp: Stamp | None = None  # of the file whose header described it

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * row_bytes(self.format, self.shape[-1])

    def rows(self, first: int, stop: int) -> np.ndarray:
        size, shape = row_bytes(self.format, self.shape[-1]), (stop - first, self.shape[-1])
        return StoredTensor(self.name, self.format, shape, self.path, self.offset + first * size, self.stamp).read()

    def read(self) -> np.ndarray:
        """A read-only map of the bytes, as uint8 [*shape[:-1], row bytes]. Dropping it gives the memory back.

        Within `reading_with`, it is what that reader gives.
        """
        shape = (*self.shape[:-1], row_bytes(self.format, self.shape[-1]))
        if reader := _READER.get():
            return reader(self).reshape(shape)
        with self._opened() as file:
            return np.asarray(np.memmap(file, np.uint8, "r", self.offset, shape))

    def gather(self, picks: np.ndarray) -> np.ndarray:
        """A copy of scattered rows. They are read and not mapped, since a page fault brings in its neighbours too."""
        size = row_bytes(self.format, self.shape[-1])
        rows, starts = np.empty((len(picks), size), np.uint8), [self.offset + row * size for row in picks.tolist()]
        with self._opened() as file:
            if len(starts) > 1:
                read_ahead(file, starts, size)
            for row, start in zip(rows, starts, strict=True):
                file.seek(start)
                if file.readinto(row.data) != size:
                    raise changed(self.path)
        return rows

    @contextmanager
    def _opened(self) -> Iterator[FileIO]:
        try:
            with self.path.open("rb", buffering=0) as file:
                if self.stamp not in (None, stamp_of(os.fstat(file.fileno()))):
                    raise changed(self.path)
                yield file
        except OSError as error:
            raise unreadable(self.path, error) from None


_READER: ContextVar[Callable[[StoredTensor], np.ndarray] | None] = ContextVar("reader", default=None)


@contextmanager
def reading_with(reader: Callable[[StoredTensor], np.ndarray]) -> Iterator[None]:
    """This thread's tensors are read by `reader` and not mapped, however deep in a derived weight they lie."""
    token = _READER.set(reader)
    try:
        yield
    finally:
        _READER.reset(token)


@dataclass(frozen=True)
class Checkpoint:
    kind: Literal["gguf", "huggingface"]
    path: Path  # the (first) GGUF file, or the folder
    metadata: Mapping[str, Any]  # GGUF's keys and values, or config.json
    tensors: Mapping[str, StoredTensor]
