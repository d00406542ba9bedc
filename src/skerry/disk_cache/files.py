"""Files that can be made again. Each appears whole, by renaming, and ends with a seal: a digest of its name and bytes.

The seal shows any damage, so they need neither a lock nor a flush to the disk. Outputs use `checkpoints.atomic`.
"""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PARTIAL = ".partial"  # ends the name of a file that is being written, or that a killed process left
SEAL_BYTES = hashlib.sha256().digest_size
_PIECE = 1 << 20


def save(path: Path, contents: bytes | memoryview, mode: int = 0o666) -> None:
    """For what only saves time, so that a full or read-only folder is no error."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, mode) as file:
            file.writelines([contents, _seal(path, contents).digest()])


def load(path: Path) -> memoryview | None:
    """What was saved, or None if it is absent or damaged."""
    try:
        with path.open("rb") as file:
            stored = memoryview(bytearray(os.fstat(file.fileno()).st_size))
            file.readinto(stored)
    except OSError:
        return None
    contents = stored[:-SEAL_BYTES]
    return contents if stored[-SEAL_BYTES:] == _seal(path, contents).digest() else None


@contextmanager
def sealing(path: Path) -> Iterator[BinaryIO]:
    """For a file that is too large to hold in memory. Check it with `is_sealed`."""
    with replacing(path) as file:
        yield file
        seal = _seal_of_start(path, file, file.seek(0, os.SEEK_END))
        file.write(seal)


def is_sealed(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return _seal_of_start(path, file, file.seek(0, os.SEEK_END) - SEAL_BYTES) == file.read()
    except OSError:
        return False


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """With no seal, for a format that has checksums of its own."""
    partial = path.with_name(f"{path.name}.{os.urandom(4).hex()}{PARTIAL}")
    try:
        with open(partial, "x+b", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        if path.is_dir():
            remove(path)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)  # or a disk that it filled would stay full


def remove(path: Path) -> None:
    """A file, a link or a folder, if there is one."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _seal(path: Path, contents: bytes | memoryview = b"") -> "hashlib._Hash":
    seal = hashlib.sha256(os.fsencode(path.name))
    seal.update(contents)
    return seal


def _seal_of_start(path: Path, file: BinaryIO, size: int) -> bytes:
    seal = _seal(path)
    file.seek(0)
    for start in range(0, size, _PIECE):
        seal.update(file.read(min(_PIECE, size - start)))
    return seal.digest()
