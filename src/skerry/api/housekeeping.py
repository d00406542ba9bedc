"""Listing and clearing the cache folder."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

from skerry.disk_cache import cache_folder
from skerry.disk_cache.files import PARTIAL
from skerry.disk_cache.locks import InUse, empty, locked
from skerry.errors import SkerryError, did_you_mean

# SKERRY_CACHE may name a folder that holds other things, even under `models`, so only names of Skerry's making count.
_OWN_NAMES = MappingProxyType(
    {
        "models": r".+-[0-9a-f]{16}",
        "statistics": r".+-[0-9a-f]{16}",
        "prefixes": r"[0-9a-f]{64}",
        "kernels": r"\w+-[0-9a-f]{16}\.o",
        "usage": r"[0-9a-f]{16}",
        "hub": r"[0-9a-f]{16}",
        "checked": r"[0-9a-f]{16}",
    }
)


@dataclass(frozen=True)
class Entry:
    """A quantized model or its statistics, or else all of a kind's small files."""

    kind: str
    name: str
    bytes: int


def cache_entries() -> list[Entry]:
    entries = []
    for kind in _OWN_NAMES:
        paths = list(_own(kind))
        entries += [Entry(kind, path.name, _size(path)) for path in paths if path.is_dir()]
        if files := [path for path in paths if path.is_file()]:
            entries.append(Entry(kind, f"{len(files):,} in all", sum(map(_size, files))))
    return entries


def clear_cache(what: str) -> tuple[int, list[str]]:
    """`what` is all, a kind or an entry's name. Gives the bytes freed, and the entries left because they are in use."""
    paths = {path: kind for kind in _OWN_NAMES for path in _own(kind)}
    names = ["all", *_OWN_NAMES, *(path.name for path in paths if path.is_dir())]
    if what not in names:
        raise SkerryError(f"The cache has no {what!r}.{did_you_mean(what, names)} `skerry cache` lists what it has.")
    freed, in_use = 0, []
    for path in (path for path, kind in paths.items() if what in ("all", kind, path.name)):
        size = _size(path)
        try:
            _remove(path)
            freed += size
        except InUse:
            in_use.append(path.name)
        except OSError as error:
            raise SkerryError(f"Cannot delete {path}: {error.strerror}. Clear the cache as its owner.") from None
    return freed, in_use


def _own(kind: str) -> Iterator[Path]:
    for path in sorted((cache_folder() / kind).glob("*")):
        if re.fullmatch(rf"{_OWN_NAMES[kind]}(\.[0-9a-f]+{re.escape(PARTIAL)})?", path.name) and not path.is_symlink():
            yield path


def _size(path: Path) -> int:
    size = 0
    with suppress(FileNotFoundError):  # another process is changing it
        for file in filter(Path.is_file, (path, *path.rglob("*"))):
            size += file.lstat().st_size
    return size


def _remove(path: Path) -> None:
    if path.is_dir():
        with locked(path, before_waiting=None):
            empty(path)
    else:
        path.unlink(missing_ok=True)
