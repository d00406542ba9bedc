"""NumPy's archives, written an array at a time. Each array in one carries a checksum."""

import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np


def write_archive(path: Path, arrays: Iterable[tuple[str, np.ndarray]]) -> None:
    """It replaces `path` only once it is whole. The caller holds the folder's lock."""
    partial = path.with_suffix(".partial")
    try:
        with zipfile.ZipFile(partial, "w") as archive:
            for name, array in arrays:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)  # or a disk that it filled would stay full


@contextmanager
def read_archive(path: Path) -> Iterator[Mapping[str, Any]]:
    """Threads may share it. Damage of any kind shows as `zipfile.BadZipFile`."""
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
        yield arrays
