"""Where Skerry keeps what it can make again. An entry's name is a digest of all that went into it, so none is stale."""

import functools
import hashlib
import os
from pathlib import Path

import platformdirs

from skerry.errors import SkerryError
from skerry.user_files import user_path


def cache_folder() -> Path:
    """Everything in it is disposable. A new kind of entry needs a line in `api.housekeeping`, to be listed."""
    try:
        return user_path("SKERRY_CACHE", os.environ.get("SKERRY_CACHE") or platformdirs.user_cache_dir("skerry"))
    except RuntimeError:
        raise SkerryError("This user has no home folder for the cache. Set SKERRY_CACHE to a folder.") from None


def digest(identity: object) -> str:
    """Of values that `repr` tells apart."""
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]


@functools.cache
def source_digest(folder: str | Path) -> str:
    """Of the Python files under `folder`, which if relative is one of Skerry's packages."""
    files = sorted((Path(__file__).parents[1] / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
