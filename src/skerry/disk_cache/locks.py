"""One process at a time. The system frees a killed process's lock, and any other leaves no file behind."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from skerry.disk_cache.files import remove

LOCK = "lock"  # the file that a process holds while it uses the folder that it is in
_POLL_SECONDS = 0.05


class InUse(Exception):
    """Another process or thread has the lock."""


@contextmanager
def holding(lock_file: Path) -> Iterator[None]:
    """It does not wait."""
    import filelock  # slow to import, and most runs lock nothing

    try:
        held = filelock.FileLock(lock_file).acquire(blocking=False)
    except filelock.Timeout:
        raise InUse from None
    with held:
        try:
            yield
        finally:
            # Before the release, or it could be the next holder's file. filelock passes over one that is unlinked.
            with suppress(OSError):
                lock_file.unlink()


@contextmanager
def locked(folder: Path, before_waiting: Callable[[], None] | None) -> Iterator[None]:
    """Makes the folder, and removes it at the end if it is empty. With no `before_waiting` it may raise `InUse`."""
    try:
        with _acquired(folder, before_waiting):
            yield
    finally:
        with suppress(OSError):
            folder.rmdir()


def empty(folder: Path, but: str = LOCK) -> None:
    """Of a folder whose lock is held."""
    for path in list(folder.iterdir()):
        if path.name not in (LOCK, but):
            remove(path)


def _acquired(folder: Path, before_waiting: Callable[[], None] | None) -> ExitStack:
    folder.parent.mkdir(parents=True, exist_ok=True)
    if folder.is_file() or (folder.is_symlink() and not folder.exists()):
        folder.unlink(missing_ok=True)
    held, has_waited = ExitStack(), False
    while True:
        with suppress(FileExistsError):
            folder.mkdir()
        try:
            held.enter_context(holding(folder / LOCK))
            return held
        except (FileNotFoundError, FileExistsError):
            pass  # the last holder was removing the folder
        except InUse:
            if before_waiting is None:
                raise
            if not has_waited:
                before_waiting()
            has_waited = True
        time.sleep(_POLL_SECONDS)
