"""NumPy's archives, written and read an array at a time. Each array in one carries a checksum."""

import io
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from skerry.disk_cache.files import replacing
from skerry.errors import SkerryError


class DamagedArchiveError(SkerryError):
    pass


def write_archive(path: Path, arrays: Iterable[tuple[str, np.ndarray]]) -> None:
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


@contextmanager
def read_archive(path: Path) -> Iterator[Mapping[str, np.ndarray]]:
    """Its arrays are read-only, and threads may share it. Damage of any kind raises `DamagedArchiveError`."""
    with ExitStack() as held:
        with _as_damage(path):
            archive = _Archive(path, held.enter_context(path.open("rb")))
        yield archive


def is_intact(path: Path) -> bool:
    """Reads all of it."""
    try:
        with read_archive(path) as arrays:
            for name in arrays:
                arrays[name]
    except DamagedArchiveError:
        return False
    return True


class _Archive(Mapping[str, np.ndarray]):
    """`np.load` would allocate whatever an array's header claims, and inflate whatever is compressed."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._zip = path, zipfile.ZipFile(file)
        members = self._zip.infolist()
        # A damaged length in the list of members turns those after it into a comment.
        is_plain = all(member.compress_type == zipfile.ZIP_STORED and not member.comment for member in members)
        if not is_plain or sum(member.compress_size for member in members) > path.stat().st_size:
            raise ValueError("it claims more than it holds")
        self._members = {member.filename.removesuffix(".npy"): member for member in members}

    def __getitem__(self, name: str) -> np.ndarray:
        with _as_damage(self._path):
            data = self._zip.read(self._members[name])
            header = io.BytesIO(data)
            np.lib.format.read_magic(header)
            shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(header)
            return np.frombuffer(data, dtype, offset=header.tell()).reshape(shape, order="F" if is_fortran else "C")

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)


@contextmanager
def _as_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # zipfile and NumPy raise a dozen kinds for bad bytes
        state = "was deleted while it was in use" if isinstance(error, FileNotFoundError) else "is damaged"
        raise DamagedArchiveError(f"{path} {state}. Run the same command again, which makes it anew.") from error
