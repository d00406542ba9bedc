"""Reading and writing files in the ways that differ between systems."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterable
from io import FileIO
from pathlib import Path
from typing import BinaryIO

import numpy as np

DIRECT_ALIGNMENT = 4096  # the largest sector in use
_WRITE_BEHIND = 16 << 20


def bypass_page_cache(file: int) -> None:
    """Where the system can. Reads must then start and end on multiples of DIRECT_ALIGNMENT, in file and memory."""
    if sys.platform != "win32":
        import fcntl

        with contextlib.suppress(OSError):  # not every file system has direct reads
            if sys.platform == "darwin":
                fcntl.fcntl(file, fcntl.F_NOCACHE, 1)
            else:
                fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)


def read_at(file: FileIO, target: np.ndarray, offset: int) -> int:
    """How many bytes one read gave. Threads may share the file."""
    if sys.platform == "win32":  # which has no read that leaves the position alone
        with FileIO(file.name) as own:
            own.seek(offset)
            return own.readinto(target.data)
    return os.preadv(file.fileno(), [target.data], offset)


def read_ahead(file: FileIO, starts: Iterable[int], size: int) -> None:
    """Lets the disk fetch all of these runs of bytes at once, on Linux."""
    if sys.platform == "linux":
        for start in starts:
            os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_WILLNEED)


def write_behind(file: BinaryIO, written: int) -> None:
    """Call after each write. Now and then it starts the disk on what is new, and gives back the pages that are done.

    The final flush then has little to wait for, and a large output does not push its source out of memory.
    """
    if sys.platform == "linux" and file.tell() % _WRITE_BEHIND < written:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def make_private_folder(path: Path) -> None:
    """Makes the folder if need be, and closes it to other users. On Windows the user's profile is private already."""
    path.mkdir(0o700, parents=True, exist_ok=True)
    if sys.platform != "win32":
        status = path.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise PermissionError(f"{path} is a link, or belongs to another user")
        if status.st_mode & 0o077:
            path.chmod(0o700)


def stdin_has_unread_bytes() -> bool:
    """Whether a pipe or a file holds some. It neither reads nor waits, and on Windows it always says no."""
    if sys.platform != "win32":
        import fcntl
        import termios

        with contextlib.suppress(OSError):
            return not os.isatty(0) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    return False
