"""What can happen to a file in the cache."""

import os
import shutil


def flip_a_bit(path, at=None):
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2 if at is None else at] ^= 1
    path.write_bytes(contents)


def rot(path, at=None):
    """The same, so that neither its size nor its time shows it."""
    status = path.stat()
    flip_a_bit(path, at)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-5])


def swap_kind(path):
    """A file becomes a folder, and a folder a file."""
    if path.is_dir():
        shutil.rmtree(path)
        path.write_text("in the way")
    else:
        path.unlink()
        (path / "in the way").mkdir(parents=True)
