"""Folders that hold what was made from a model: their names, which change with all that went in, and their locks."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from skerry.checkpoints.atomic import DestinationError
from skerry.checkpoints.checkpoint import Checkpoint
from skerry.disk_cache import digest, source_digest
from skerry.disk_cache.files import PARTIAL, remove
from skerry.disk_cache.locks import empty, locked
from skerry.errors import SkerryError
from skerry.progress import note
from skerry.quantization.source import source_files

_CODE = (
    *("quantization", "planning", "rules", "models", "layers", "ops", "text"),
    *("layouts", "weights", "checkpoints", "formats", "backends/cpu/vector"),
)


def source_version(checkpoint: Checkpoint) -> str:
    """Changes with the model's files, and with the code that reads and quantizes them."""
    files = [(path.name, path.stat()) for path in source_files(checkpoint)]
    states = [(name, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for name, status in files]
    return digest((states, [source_digest(folder) for folder in _CODE]))


def taking_turns(folder: Path, progress: bool) -> AbstractContextManager[None]:
    """Makes the folder, and waits until no other process is using it."""

    def tell() -> None:
        if progress:
            note("Waiting for another process that is quantizing this model.")

    return locked(folder, tell)


def only_subfolder(folder: Path, name: str) -> Path:
    """Makes `folder / name`, and removes what it supersedes, and what a killed run was writing in it."""
    empty(folder, but=name)
    subfolder = folder / name
    if not subfolder.is_dir():
        remove(subfolder)
        subfolder.mkdir()
    for leftover in list(subfolder.rglob(f"*{PARTIAL}")):
        remove(leftover)
    return subfolder


@contextmanager
def caching(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, DestinationError) as error:
        raise SkerryError(
            f"Cannot cache {what}. Set SKERRY_CACHE to a writable folder with room, or make room with "
            f"`skerry cache --clear all`. ({error})"
        ) from None
