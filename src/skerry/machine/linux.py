"""The text files in which Linux describes the machine. Other systems lack them, and so they read as empty."""

import os
from pathlib import Path


def words_in(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).split()
    except OSError:
        return []


def control_groups(root: Path, controller: str) -> list[Path]:
    """The process's control groups, versions 2 and 1, with their ancestors, whose limits also bind it."""
    folders = []
    for line in words_in(root / "proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            inner = Path(group.lstrip("/"))
            folders += [root / "sys/fs/cgroup" / controllers / path for path in (inner, *inner.parents)]
    return folders
