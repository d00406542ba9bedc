"""Pages and snapshots on disk, for later processes. Whatever goes wrong there only loses the saving."""

import hashlib
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import numpy as np

from skerry.machine import make_private_folder

_SEAL_BYTES = hashlib.sha256().digest_size
_SURVEYS = 16  # while the limit is written once. Between them, what other processes write goes unseen


class Folder(Protocol):
    def read(self, name: bytes) -> np.ndarray | None: ...

    def keep(self, name: bytes, used_ns: int, contents: Callable[[], np.ndarray]) -> None: ...

    def remove(self, name: bytes) -> None: ...


class CacheFolder:
    """One file for each entry, of any model. A file's time says when it was last used, and the oldest go first.

    `identity` names all that decides an entry's bytes besides its tokens. Files appear whole, by renaming, so
    processes need no lock.
    """

    def __init__(self, path: Path, identity: bytes, limit: int) -> None:
        self._path, self.identity, self._limit = path, identity, limit
        self._allowance = 0  # bytes that may be written before the next survey
        self._no_room_up_to_ns = 0  # or each further page of a prompt that is past the limit would cost a survey
        with suppress(OSError):
            self._make_private()
            self._make_room(0, sys.maxsize)

    def read(self, name: bytes) -> np.ndarray | None:
        file = self._file(name)
        try:
            self._make_private()
            stored = np.fromfile(file, np.uint8)
        except OSError:
            return None
        if stored[:_SEAL_BYTES].tobytes() == _seal(file, stored[_SEAL_BYTES:]):
            return stored[_SEAL_BYTES:]
        self.remove(name)
        return None

    def keep(self, name: bytes, used_ns: int, contents: Callable[[], np.ndarray]) -> None:
        """Note that an entry was used, and write it if it is not there."""
        file = self._file(name)
        with suppress(OSError):
            self._make_private()
            if file.exists() or self._write(file, contents(), used_ns):
                os.utime(file, ns=(used_ns, used_ns))

    def remove(self, name: bytes) -> None:
        with suppress(OSError):
            self._file(name).unlink()

    def _file(self, name: bytes) -> Path:
        return self._path / hashlib.sha256(self.identity + name).hexdigest()

    def _make_private(self) -> None:
        """At every use, since the cache may be deleted at any time and someone else may make the folder anew."""
        make_private_folder(self._path)

    def _write(self, file: Path, contents: np.ndarray, used_ns: int) -> bool:
        size = _SEAL_BYTES + contents.nbytes
        if size > self._allowance:
            if size > self._limit or used_ns <= self._no_room_up_to_ns:
                return False
            if not self._make_room(size, used_ns):
                self._no_room_up_to_ns = used_ns
                return False
        self._allowance -= size
        descriptor, partial = tempfile.mkstemp(dir=self._path)  # for its owner alone
        try:
            with os.fdopen(descriptor, "wb") as output:
                output.writelines([_seal(file, contents), contents.data])
            Path(partial).replace(file)
        finally:
            Path(partial).unlink(missing_ok=True)
        return True

    def _make_room(self, size: int, used_ns: int) -> bool:
        """By removing only what was used before `used_ns`."""
        files = []
        for file in self._path.iterdir():
            with suppress(FileNotFoundError):
                status = file.lstat()
                files.append((status.st_mtime_ns, status.st_size, file))
        wanted = max(size, self._limit // _SURVEYS) if size else 0
        room = self._limit - sum(size for _, size, _ in files)
        for time, freed, file in sorted(files):
            if room >= wanted or time >= used_ns:
                break
            file.unlink(missing_ok=True)
            room += freed
        self._allowance = min(room, wanted)
        return room >= size


def _seal(file: Path, contents: np.ndarray) -> bytes:
    """Catches damage, and a file under another's name."""
    digest = hashlib.sha256(file.name.encode())
    digest.update(contents.data)
    return digest.digest()
