import shutil
import signal
import tracemalloc
from dataclasses import replace

import gguf
import numpy as np
import pytest

from skerry.checkpoints import open_checkpoint
from skerry.checkpoints.gguf_writer import PlannedTensor, typed_metadata, write_gguf
from skerry.errors import SkerryError
from skerry.formats import F32
from tests.checkpoints.files import as_bytes, contents, key, raw_gguf, save_gguf, string
from tests.processes import python

ONES = PlannedTensor("w", F32, (2, 3), lambda: iter(np.ones((2, 3), np.float32)))


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def after(action):
    """A tensor that is interrupted by `action` when half written."""

    def produce():
        yield np.ones(3, np.float32)
        action()
        yield np.ones(3, np.float32)

    return replace(ONES, produce=produce)


NEVER = after(lambda: pytest.fail("the destination should have been refused first"))


def copy(source, path):
    checkpoint = open_checkpoint(source)
    tensors = [
        PlannedTensor(name, stored.format, stored.shape, lambda stored=stored: iter(np.atleast_2d(stored.read())))
        for name, stored in checkpoint.tensors.items()
    ]
    write_gguf(path, typed_metadata(checkpoint), tensors, force=False)


@pytest.mark.parametrize("layout", [{}, {"alignment": 64}, {"split_max_tensors": 6}])
def test_copy_is_what_the_gguf_package_writes(tmp_path, layout):
    (tmp_path / "source").mkdir()
    save_gguf(tmp_path / "source" / "m.gguf", **layout)
    save_gguf(tmp_path / "expected.gguf")
    copy(tmp_path / "source", tmp_path / "copy.gguf")
    assert (tmp_path / "copy.gguf").read_bytes() == (tmp_path / "expected.gguf").read_bytes()
    assert (tmp_path / "copy.gguf").stat().st_mode == (tmp_path / "expected.gguf").stat().st_mode
    assert names(tmp_path) == ["copy.gguf", "expected.gguf", "source"]


def test_copy_keeps_tokens_that_are_not_utf8_and_survives_empty_arrays(tmp_path):
    tokens = key(b"tokens", 9, b"\x08\0\0\0" + (1).to_bytes(8, "little") + string(b"\xff\xfe"))
    (tmp_path / "m.gguf").write_bytes(raw_gguf([tokens, key(b"none", 9, bytes(12))]))
    copy(tmp_path / "m.gguf", tmp_path / "copy.gguf")
    assert tokens in (tmp_path / "copy.gguf").read_bytes()


def test_pieces_may_be_strided(tmp_path):
    values = np.arange(6, dtype=np.float32).reshape(3, 2).T
    write_gguf(tmp_path / "m.gguf", {}, [replace(ONES, produce=lambda: iter([values]))], force=False)
    np.testing.assert_array_equal(gguf.GGUFReader(tmp_path / "m.gguf").tensors[0].data, values)


def test_memory_does_not_grow_with_the_tensor(tmp_path):
    big = PlannedTensor("w", F32, (128, 2**16), lambda: (np.zeros(2**16, np.float32) for _ in range(128)))
    write_gguf(tmp_path / "imports.gguf", {}, [ONES], force=False)
    tracemalloc.start()
    try:
        write_gguf(tmp_path / "m.gguf", {}, [big], force=False)
        assert tracemalloc.get_traced_memory()[1] < big.nbytes / 8
    finally:
        tracemalloc.stop()


def test_replaces_only_with_force(tmp_path):
    path = tmp_path / ("é" * 125 + ".gguf")  # as long as a name may be
    path.write_text("precious")
    with pytest.raises(SkerryError, match="--force"):
        write_gguf(path, {}, [NEVER], force=False)
    assert path.read_text() == "precious"
    write_gguf(path, {}, [ONES], force=True)
    assert contents(open_checkpoint(path)) == as_bytes({"w": np.ones(6, np.float32)})


def test_file_that_appears_meanwhile_is_kept(tmp_path):
    path = tmp_path / "m.gguf"
    with pytest.raises(SkerryError, match="already exists"):
        write_gguf(path, {}, [after(lambda: path.write_text("precious"))], force=False)
    assert (path.read_text(), names(tmp_path)) == ("precious", ["m.gguf"])


@pytest.mark.parametrize(
    ("tensor", "error"),
    [(after(lambda: signal.raise_signal(signal.SIGINT)), KeyboardInterrupt), (replace(ONES, shape=(3, 3)), ValueError)],
)
def test_failure_leaves_the_old_file_and_nothing_else(tmp_path, tensor, error):
    (tmp_path / "m.gguf").write_text("precious")
    with pytest.raises(error):
        write_gguf(tmp_path / "m.gguf", {}, [tensor], force=True)
    assert ((tmp_path / "m.gguf").read_text(), names(tmp_path)) == ("precious", ["m.gguf"])


def test_bad_destinations_are_refused_before_any_work(tmp_path):
    with pytest.raises(SkerryError, match="absent does not exist"):
        write_gguf(tmp_path / "absent" / "m.gguf", {}, [NEVER], force=True)
    with pytest.raises(SkerryError, match="is a folder"):
        write_gguf(tmp_path, {}, [NEVER], force=True)
    with pytest.raises(SkerryError, match="Not enough disk space"):
        write_gguf(tmp_path / "m.gguf", {}, [replace(NEVER, shape=(shutil.disk_usage(tmp_path).total,))], force=True)
    assert not names(tmp_path)


def test_second_writer_is_refused_and_the_first_finishes(tmp_path):
    def intrude():
        with pytest.raises(SkerryError, match="Another process"):
            write_gguf(tmp_path / "m.gguf", {}, [NEVER], force=True)

    write_gguf(tmp_path / "m.gguf", {}, [after(intrude)], force=False)
    assert names(tmp_path) == ["m.gguf"]


def write_in_child(folder, before="pass", midway="pass"):
    program = f"""
import os, numpy as np
from skerry.checkpoints.gguf_writer import PlannedTensor, write_gguf
from skerry.formats import F32
from tests.processes import cap
import filelock
def produce():
    yield np.ones(2**14, np.float32)
    {midway}
{before}
write_gguf("m [1].gguf", {{}}, [PlannedTensor("w", F32, (2**14,), produce)], False)
"""
    return python("-c", program, cwd=folder, check=False).stderr


@pytest.mark.posix
def test_leftovers_of_a_killed_run_are_cleared(tmp_path):
    write_in_child(tmp_path, midway="os._exit(9)")
    assert list(tmp_path.glob("*.partial")) and not list(tmp_path.glob("*.gguf"))
    write_gguf(tmp_path / "m [1].gguf", {}, [ONES], force=False)
    assert names(tmp_path) == ["m [1].gguf"]


@pytest.mark.posix
def test_running_out_of_room_midway(tmp_path):
    errors = write_in_child(tmp_path, before="cap(FSIZE=4096)")
    assert "DestinationError: Cannot write m [1].gguf: File too large" in errors
    assert not names(tmp_path)


@pytest.mark.posix
def test_unwritable_folder(tmp_path):
    tmp_path.chmod(0o555)
    errors = write_in_child(tmp_path, before="if os.getuid() == 0: os.setuid(65534)")  # modes do not bind root
    tmp_path.chmod(0o755)
    assert "DestinationError: Cannot write m [1].gguf: Permission denied" in errors
