"""Where Skerry keeps what it can make again, and how it knows that its own code has changed since."""

import functools
import hashlib
import os
from pathlib import Path

import platformdirs

LOCK = "lock"  # the file that a process holds while it uses the folder that it is in


def cache_folder() -> Path:
    """Holds quantized models and compiled kernels. Everything in it is disposable."""
    return Path(os.environ.get("SKERRY_CACHE") or platformdirs.user_cache_dir("skerry")).expanduser()


@functools.cache
def source_digest(folder: str | Path) -> str:
    """Of the Python files under `folder`, which if relative is one of Skerry's packages."""
    files = sorted((Path(__file__).parent / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
