"""NumPy's archives, written and read an array at a time. Each array in one carries a checksum.

An archive's comment is a seal of its place and its list of arrays. One that another program wrote or altered, or that
was copied from elsewhere, counts as damaged, so readers can rely on the names and shapes that they find.
"""

import io
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from skerry.disk_cache import digest
from skerry.disk_cache.files import replacing
from skerry.errors import SkerryError


class DamagedArchiveError(SkerryError):
    pass


def write_archive(path: Path, arrays: Iterable[tuple[str, np.ndarray]]) -> None:
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
        archive.comment = _seal(path, archive)


@contextmanager
def read_archive(path: Path, contents: memoryview | None = None) -> Iterator[Mapping[str, np.ndarray]]:
    """Its arrays are read-only, and threads may share it. Damage of any kind raises `DamagedArchiveError`.

    `contents` stand in for the file, on a machine that they were sent to.
    """
    with ExitStack() as held:
        with _as_damage(path):
            archive = _Archive(path, held.enter_context(path.open("rb") if contents is None else _InMemory(contents)))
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


def _seal(path: Path, archive: zipfile.ZipFile) -> bytes:
    members = [(member.filename, member.file_size, member.CRC) for member in archive.infolist()]
    return digest((path.parent.name, path.name, members)).encode()


class _InMemory(io.BufferedIOBase):
    """`io.BytesIO` would copy the gigabytes."""

    def __init__(self, contents: memoryview) -> None:
        self._contents, self._place = contents, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = offset + (0, self._place, len(self._contents))[whence]
        return self._place

    def read(self, size: int | None = -1) -> bytes:
        data = bytes(self._contents[self._place :][: None if size == -1 else size])
        self._place += len(data)
        return data


class _Archive(Mapping[str, np.ndarray]):
    """`np.load` would allocate whatever an array's header claims, and inflate whatever is compressed."""

    def __init__(self, path: Path, file: io.BufferedIOBase) -> None:
        self._path, self._zip = path, zipfile.ZipFile(file)
        members = self._zip.infolist()
        if self._zip.comment != _seal(path, self._zip):
            raise ValueError("it is not what was written here")
        is_plain = all(member.compress_type == zipfile.ZIP_STORED for member in members)
        if not is_plain or sum(member.compress_size for member in members) > file.seek(0, io.SEEK_END):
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
