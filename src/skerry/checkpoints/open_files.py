"""Reading tensors again and again while a model runs, into memory of the reader's own."""

import os
from collections.abc import Iterable
from io import FileIO
from pathlib import Path

import numpy as np

from skerry.checkpoints.checkpoint import StoredTensor, changed, stamp_of, unreadable
from skerry.machine import DIRECT_ALIGNMENT, bypass_page_cache, read_at, reserve


class OpenFiles:
    """Any thread may read. A file that is deleted or replaced by name is still read as it was."""

    def __init__(self) -> None:
        self._files: dict[Path, FileIO] = {}
        self._cached = True

    def open(self, paths: Iterable[Path], cached: bool) -> None:
        """Unless `cached`, reads go round the page cache, and leave what it holds alone."""
        self._cached = cached
        for path in paths:
            self._file(path)

    def _file(self, path: Path) -> FileIO:
        if path not in self._files:
            try:
                file = FileIO(path)
            except OSError as error:
                raise unreadable(path, error) from None
            if not self._cached:
                bypass_page_cache(file.fileno())
            if self._files.setdefault(path, file) is not file:  # another thread was first
                file.close()
        return self._files[path]

    def read(self, tensor: StoredTensor, space: np.ndarray) -> np.ndarray:
        """The tensor's bytes, somewhere in `space`, which is aligned and as long as `space_for` says."""
        file, lead = self._file(tensor.path), tensor.offset % DIRECT_ALIGNMENT
        filled, end = 0, lead + tensor.nbytes
        try:
            while filled < end and (count := read_at(file, space[filled:], tensor.offset - lead + filled)):
                filled += count
            stamp = stamp_of(os.fstat(file.fileno()))  # afterwards, so that a write during the read shows too
        except OSError as error:
            if tensor.stamp in (None, stamp_of(os.fstat(file.fileno()))):
                raise unreadable(tensor.path, error) from None
            raise changed(tensor.path) from None
        if filled < end or tensor.stamp not in (None, stamp):
            raise changed(tensor.path)
        return space[lead:end]

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()


def space_for(offset: int, size: int) -> int:
    return -(-(offset % DIRECT_ALIGNMENT + size) // DIRECT_ALIGNMENT) * DIRECT_ALIGNMENT


class ReadBuffer:
    """One thread's memory to read into. What `read` gives is good until `clear`."""

    def __init__(self, files: OpenFiles, size: int) -> None:
        self._files, self._memory, self._used = files, reserve(size), 0

    def read(self, tensor: StoredTensor) -> np.ndarray:
        size = space_for(tensor.offset, tensor.nbytes)
        if self._used + size > len(self._memory):
            return self._files.read(tensor, reserve(size))
        self._used += size
        return self._files.read(tensor, self._memory[self._used - size : self._used])

    def clear(self) -> None:
        self._used = 0
