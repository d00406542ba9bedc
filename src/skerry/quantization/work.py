"""The folder beside the output in which rounded weights wait to be written, and from which a killed run resumes."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from skerry.checkpoints.atomic import DestinationError, writing_to
from skerry.checkpoints.checkpoint import StoredTensor
from skerry.disk_cache import digest
from skerry.disk_cache.files import is_sealed, sealing
from skerry.formats import Format
from skerry.progress import size_text
from skerry.quantization.keeping import only_subfolder, taking_turns
from skerry.weights import Weight


@dataclass(frozen=True)
class Work:
    folder: Path

    def subfolder(self, name: str) -> "Work":
        (self.folder / name).mkdir(exist_ok=True)
        return Work(self.folder / name)

    def has(self, weight: Weight, format: Format) -> bool:
        return is_sealed(self._path(weight, format))

    def keep(self, weight: Weight, format: Format, pieces: Iterable[np.ndarray]) -> Weight:
        with sealing(self._path(weight, format)) as file:
            file.writelines(np.ascontiguousarray(piece).data for piece in pieces)
        return self.kept(weight, format)

    def kept(self, weight: Weight, format: Format) -> Weight:
        return replace(weight, parts=(StoredTensor(weight.name, format, weight.shape, self._path(weight, format), 0),))

    def _path(self, weight: Weight, format: Format) -> Path:
        return self.folder / f"{weight.gguf_name}.{format.name}.{format.block_bytes}"


def _folder_for(out: Path) -> Path:
    out = Path(os.path.abspath(out))  # noqa: PTH100
    return out.parent / f"{out.name[:48]}.{digest(out.name)[:8]}.unfinished"


def check_room(out: Path, needed: int) -> None:
    """`needed` is for the output and its work together."""
    folder = _folder_for(out)
    needed -= sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    if needed > (free := shutil.disk_usage(folder.parent).free):
        raise DestinationError(
            f"Not enough disk space for {out}: with the rounded layers that it is made from, it needs "
            f"{size_text(needed)} and {size_text(free)} is free. Make room, or choose another folder."
        )


@contextmanager
def work_beside(out: Path, identity: object, progress: bool) -> Iterator[Work]:
    """It is removed on success, and if it holds nothing. Work of another `identity` is never used."""
    folder = _folder_for(out)
    with writing_to(out), taking_turns(folder, progress):
        work = only_subfolder(folder, digest(identity))
        try:
            yield Work(work)
        except BaseException:
            with suppress(OSError):
                work.rmdir()
            raise
        shutil.rmtree(work)
