"""What can happen to a file in the cache."""

import shutil


def flip_a_bit(path):
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 0x10
    path.write_bytes(contents)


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
