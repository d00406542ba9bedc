"""Pages and snapshots on disk, for later processes. Whatever goes wrong there only loses the saving."""

import hashlib
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import numpy as np

from skerry.disk_cache import files
from skerry.machine import make_private_folder

_SURVEYS = 16  # while the limit is written once. Between them, what other processes write goes unseen


class Folder(Protocol):
    def read(self, name: bytes) -> np.ndarray | None: ...

    def keep(self, name: bytes, used_ns: int, contents: Callable[[], np.ndarray]) -> None: ...

    def remove(self, name: bytes) -> None: ...


class CacheFolder:
    """One file for each entry, of any model. A file's time says when it was last used, and the oldest go first.

    `identity` names all that decides an entry's bytes besides its tokens. The folder is made private at every use,
    since the cache may be deleted at any time and someone else may make it anew.
    """

    def __init__(self, path: Path, identity: bytes, limit: int) -> None:
        self._path, self.identity, self._limit = path, identity, limit
        self._allowance = 0  # bytes that may be written before the next survey
        self._no_room_up_to_ns = 0  # or each further page of a prompt that is past the limit would cost a survey
        with suppress(OSError):
            make_private_folder(self._path)
            self._make_room(0, sys.maxsize)

    def read(self, name: bytes) -> np.ndarray | None:
        with suppress(OSError):
            make_private_folder(self._path)
            if (contents := files.load(self._file(name))) is not None:
                return np.frombuffer(contents, np.uint8)
        self.remove(name)  # if it is damaged, so that it is kept anew
        return None

    def keep(self, name: bytes, used_ns: int, contents: Callable[[], np.ndarray]) -> None:
        """Note that an entry was used, and write it if it is not there."""
        file = self._file(name)
        with suppress(OSError):
            make_private_folder(self._path)
            if not file.exists():
                self._write(file, contents(), used_ns)
            os.utime(file, ns=(used_ns, used_ns))

    def remove(self, name: bytes) -> None:
        with suppress(OSError):
            make_private_folder(self._path)
            files.remove(self._file(name))

    def _file(self, name: bytes) -> Path:
        return self._path / hashlib.sha256(self.identity + name).hexdigest()

    def _write(self, file: Path, contents: np.ndarray, used_ns: int) -> None:
        size = contents.nbytes + files.SEAL_BYTES
        if size > self._allowance:
            if size > self._limit or used_ns <= self._no_room_up_to_ns:
                return
            if not self._make_room(size, used_ns):
                self._no_room_up_to_ns = used_ns
                return
        self._allowance -= size
        files.save(file, contents.data, 0o600)

    def _make_room(self, size: int, used_ns: int) -> bool:
        """By removing only what was used before `used_ns`."""
        entries = []
        for file in self._path.iterdir():
            with suppress(FileNotFoundError):
                status = file.lstat()
                entries.append((status.st_mtime_ns, status.st_size, file))
        wanted = max(size, self._limit // _SURVEYS) if size else 0
        room = self._limit - sum(size for _, size, _ in entries)
        for time, freed, file in sorted(entries):
            if room >= wanted or time >= used_ns:
                break
            files.remove(file)
            room += freed
        self._allowance = min(room, wanted)
        return room >= size
