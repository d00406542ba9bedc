"""Folders that hold what was made from a model: their names, which change with all that went in, and their locks."""

import hashlib
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from skerry.checkpoints.checkpoint import Checkpoint
from skerry.disk_cache import LOCK, source_digest
from skerry.quantization.source import source_files

_CODE = (
    *("quantization", "planning", "rules", "models", "layers", "text"),
    *("layouts", "weights", "checkpoints", "formats", "backends/cpu/vector"),
)


def digest(identity: object) -> str:
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]


def source_version(checkpoint: Checkpoint) -> str:
    """Changes with the model's files, and with the code that reads and quantizes them."""
    files = [(path.name, path.stat()) for path in source_files(checkpoint)]
    states = [(name, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for name, status in files]
    return digest((states, [source_digest(folder) for folder in _CODE]))


@contextmanager
def locked(folder: Path, progress: bool) -> Iterator[None]:
    """Makes the folder, and waits until no other process is using it."""
    from filelock import FileLock, Timeout

    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK)
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        if progress:
            print("Waiting for another process that is quantizing this model.", file=sys.stderr, flush=True)
        held = lock.acquire()
    with held:
        yield


def only_subfolder(folder: Path, name: str) -> Path:
    """Makes `folder / name`, and removes the subfolders that it supersedes."""
    for other in folder.iterdir():
        if other.is_dir() and other.name != name:
            shutil.rmtree(other)
    (folder / name).mkdir(exist_ok=True)
    return folder / name
