"""Where a model's folder may be written, and what it may replace."""

import os
import re
from pathlib import Path

from skerry.checkpoints.atomic import DestinationError, check_parent
from skerry.checkpoints.checkpoint import Checkpoint
from skerry.checkpoints.folder import CONFIG, INDEX, QUANTIZATION_FILES
from skerry.checkpoints.hub import CARD, is_companion
from skerry.checkpoints.safetensors_header import read_notes
from skerry.errors import SkerryError
from skerry.quantization.source import source_files

WRITER_KEY, WRITER = "quantized_by", "skerry"  # in the notes of every shard
_SHARD = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors")
_OWN_FILES = (CONFIG, INDEX, CARD, *(name for name, _ in QUANTIZATION_FILES))


def check_folder(path: Path, source: Checkpoint, force: bool) -> None:
    """`path` is resolved. An empty folder may always be replaced, an earlier output with `force`, and nothing else."""
    check_parent(path)
    if not path.exists():
        return
    if not path.is_dir():
        raise DestinationError(f"Cannot write the folder {path}: a file has that name. Choose another name.")
    if _holds(path, source.path) or any(_holds(path, file) for file in source_files(source)):
        raise SkerryError(f"{path} holds the model that is being quantized. Choose another name.")
    if os.path.ismount(path) or _holds(path, Path.cwd()):  # on Windows, Path.is_mount needs Python 3.12
        raise DestinationError(
            f"{path} cannot be replaced, as it is a mount point or holds the current folder. Name a new folder in it."
        )
    if not any(path.iterdir()):
        return
    if stranger := _first_stranger(path):
        raise DestinationError(
            f"{path} holds {stranger}, so it is not just an earlier output and will not be replaced, even with "
            "--force. Choose another name, or delete the folder yourself."
        )
    if not force:
        raise DestinationError(f"{path} already exists. Choose another name, or pass --force to replace it.")


def _holds(folder: Path, path: Path) -> bool:
    resolved = path.resolve()
    return any(place.exists() and folder.samefile(place) for place in (resolved, *resolved.parents))


def _first_stranger(folder: Path) -> str | None:
    """Something that Skerry did not write there."""
    has_shard = False
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if path.is_dir() and not path.is_symlink():
            continue
        if _SHARD.fullmatch(name) and _is_ours(path):
            has_shard = True
        elif name not in _OWN_FILES and not is_companion(name):
            return name
    return None if has_shard else min(path.name for path in folder.iterdir())


def _is_ours(shard: Path) -> bool:
    try:
        return read_notes(shard).get(WRITER_KEY) == WRITER
    except SkerryError:
        return False
