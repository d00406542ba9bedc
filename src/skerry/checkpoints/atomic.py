"""Writing a file or a folder so that its name only ever holds the whole of it."""

import glob
import os
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from skerry.disk_cache.files import remove
from skerry.disk_cache.locks import InUse, holding
from skerry.errors import SkerryError
from skerry.progress import size_text


class DestinationError(SkerryError):
    """The fault lies with where a file was to go, not with what was to go in it."""


def check_parent(path: Path) -> None:
    if not path.parent.is_dir():
        raise DestinationError(f"Cannot write {path}: the folder {path.parent} does not exist. Create it first.")
    if not os.access(path.parent, os.W_OK):
        raise DestinationError(f"Cannot write {path}: Permission denied by a read-only folder. Choose a writable one.")


def check_destination(path: Path, force: bool) -> None:
    """Refuse a path that cannot or must not be written."""
    check_parent(path)
    if path.exists() and not path.is_file():
        raise DestinationError(f"Cannot write {path}: it is a folder or a device. Give the name of a file.")
    if not force and os.path.lexists(path):
        raise DestinationError(f"{path} already exists. Choose another name, or pass --force to replace it.")


def check_space(path: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(path.parent).free):
        raise DestinationError(
            f"Not enough disk space for {path}: it needs {size_text(size)} and {size_text(free)} is free. "
            "Make room, or choose another folder."
        )


@contextmanager
def _staging(path: Path, size: int) -> Iterator[Callable[[], Path]]:
    """Gives out temporary names beside `path`, and removes whatever is left under them."""
    # Short enough for any file system, yet the same on every run, so that what a killed run left is found.
    stem = f"{path.name[:48]}.{zlib.crc32(os.fsencode(path.name)):08x}"

    def clear() -> None:
        for leftover in list(path.parent.glob(f"{glob.escape(stem)}.*.partial")):
            remove(leftover)

    with ExitStack() as held:
        try:
            held.enter_context(holding(path.parent / f"{stem}.lock"))
        except InUse:
            raise DestinationError(f"Another process is writing {path}. Wait for it, or choose another name.") from None
        clear()
        check_space(path, size)
        held.callback(clear)
        yield lambda: path.parent / f"{stem}.{os.urandom(8).hex()}.partial"


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DestinationError(
            f"Cannot write {path}: {error.strerror or error}. Choose a writable folder with enough room."
        ) from error


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def atomic_file(path: Path, size: int, force: bool) -> Iterator[Path]:
    """A temporary path beside `path`, for about `size` bytes. It is renamed on success and removed otherwise."""
    with atomic_files([path], size, force) as (partial,):
        yield partial


@contextmanager
def atomic_files(paths: Sequence[Path], size: int, force: bool) -> Iterator[list[Path]]:
    """The same for files in one folder that are of no use without the first, which goes first and appears last."""
    with writing_to(paths[0]):
        for path in paths:
            check_destination(path, force)
        with _staging(paths[0], size) as temporary:
            partials = [temporary() for _ in paths]
            yield partials
            for path, partial in zip(paths, partials, strict=True):
                _flush(partial)
                check_destination(path, force)  # the name may have been taken in the meantime
            if len(paths) > 1:
                paths[0].unlink(missing_ok=True)  # or a kill could leave old and new files that pass for one model
            for path, partial in reversed(list(zip(paths, partials, strict=True))):
                partial.replace(path)


@contextmanager
def atomic_folder(path: Path, size: int, check: Callable[[], None]) -> Iterator[Path]:
    """The same for a folder. Whatever is at `path` is deleted, unless `check` raises."""
    with writing_to(path):
        check()
        with _staging(path, size) as temporary:
            partial = temporary()
            partial.mkdir()
            yield partial
            for file in filter(Path.is_file, partial.rglob("*")):
                _flush(file)
            check()
            earlier = path.rename(temporary()) if path.exists() else None
            try:
                partial.rename(path)
            except BaseException:
                if earlier:
                    earlier.rename(path)
                raise
