"""The folder beside the output in which rounded weights wait to be written, and from which a killed run resumes."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from skerry.checkpoints.atomic import DestinationError, atomic_file, writing_to
from skerry.checkpoints.checkpoint import StoredTensor
from skerry.formats import Format, row_bytes
from skerry.quantization.keeping import digest, locked, only_subfolder
from skerry.weights import Weight


@dataclass(frozen=True)
class Work:
    folder: Path

    def subfolder(self, name: str) -> "Work":
        (self.folder / name).mkdir(exist_ok=True)
        return Work(self.folder / name)

    def has(self, weight: Weight, formats: Sequence[Format]) -> bool:
        path = self._path(weight, formats)
        return path.exists() and path.stat().st_size == _size(weight, formats)

    def keep(self, weight: Weight, formats: Sequence[Format], pieces: Iterable[np.ndarray]) -> Weight:
        with atomic_file(self._path(weight, formats), _size(weight, formats), True) as path, path.open("wb") as file:
            file.writelines(np.ascontiguousarray(piece).data for piece in pieces)
        return self.kept(weight, formats)

    def kept(self, weight: Weight, formats: Sequence[Format]) -> Weight:
        """`formats` has one for the whole weight, or one for each matrix. They all store rows alike."""
        path, size = self._path(weight, formats), _size(weight, formats) // len(formats)
        shape = weight.shape[1:] if len(formats) > 1 else weight.shape
        parts = (StoredTensor(weight.name, format, shape, path, place * size) for place, format in enumerate(formats))
        return replace(weight, parts=tuple(parts))

    def check_room(self, needed: int) -> None:
        needed -= sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise DestinationError(
                f"Not enough disk space in {self.folder.parent.parent}: the output and the rounded layers that it is "
                f"made from need {needed / 2**20:,.1f} MiB, and {free / 2**20:,.1f} MiB is free. Make room, or choose "
                "another folder."
            )

    def _path(self, weight: Weight, formats: Sequence[Format]) -> Path:
        return self.folder / f"{weight.gguf_name}.{formats[0].name}"


def _size(weight: Weight, formats: Sequence[Format]) -> int:
    return weight.size // weight.shape[-1] * row_bytes(formats[0], weight.shape[-1])


@contextmanager
def work_beside(out: Path, identity: object, progress: bool) -> Iterator[Work]:
    """It is removed on success, and if it holds nothing. Work of another `identity` is never used."""
    out = out.absolute()
    folder = out.with_name(f"{out.name[:48]}.{digest(out.name)[:8]}.unfinished")
    is_finished = False
    try:
        with writing_to(out), locked(folder, progress):
            work = only_subfolder(folder, digest(identity))
            try:
                yield Work(work)
                is_finished = True
            finally:
                if is_finished or not any(work.iterdir()):
                    shutil.rmtree(work)
    finally:
        with suppress(OSError):
            if not any(path.is_dir() for path in folder.iterdir()):
                shutil.rmtree(folder)
