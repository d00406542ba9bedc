"""Writing a file so that its name only ever holds the whole of it."""

import glob
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from skerry.errors import SkerryError


class DestinationError(SkerryError):
    """The fault lies with where a file was to go, not with what was to go in it."""


def check_destination(path: Path, force: bool) -> None:
    """Refuse a path that cannot or must not be written."""
    if not path.parent.is_dir():
        raise DestinationError(f"Cannot write {path}: the folder {path.parent} does not exist. Create it first.")
    if path.exists() and not path.is_file():
        raise DestinationError(f"Cannot write {path}: it is a folder or a device. Give the name of a file.")
    if not force and os.path.lexists(path):
        raise DestinationError(f"{path} already exists. Choose another name, or pass --force to replace it.")


@contextmanager
def _sole_writer(path: Path, lock_path: Path) -> Iterator[None]:
    import filelock  # slow to import, and most runs write nothing

    lock = filelock.FileLock(lock_path, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise DestinationError(f"Another process is writing {path}. Wait for it, or choose another name.") from None
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            lock_path.unlink()


@contextmanager
def atomic_file(path: Path, size: int, force: bool) -> Iterator[Path]:
    """A temporary path beside `path`, for about `size` bytes. It is renamed on success and removed otherwise."""
    # Short enough for any file system, yet the same on every run, so that what a killed run left is found.
    stem = f"{path.name[:48]}.{zlib.crc32(os.fsencode(path.name)):08x}"
    partial = path.parent / f"{stem}.{os.urandom(4).hex()}.partial"
    try:
        check_destination(path, force)
        with _sole_writer(path, path.parent / f"{stem}.lock"):
            for leftover in path.parent.glob(f"{glob.escape(stem)}.*.partial"):
                leftover.unlink()
            if size > (free := shutil.disk_usage(path.parent).free):
                raise DestinationError(
                    f"Not enough disk space for {path}: it needs {size / 2**20:,.1f} MiB and {free / 2**20:,.1f} MiB "
                    "is free. Make room, or choose another folder."
                )
            try:
                yield partial
                with partial.open("r+b") as file:
                    os.fsync(file.fileno())
                check_destination(path, force)  # the name may have been taken in the meantime
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise DestinationError(
            f"Cannot write {path}: {error.strerror or error}. Choose a writable folder with enough room."
        ) from error
