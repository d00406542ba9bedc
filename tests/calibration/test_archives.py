"""Kept statistics and tuning's journal lie in folders that others may have written to."""

import contextlib
import io
import tracemalloc
import zipfile

import numpy as np
import pytest

from skerry.quantization.calibration.archives import DamagedArchiveError, _seal, is_intact, read_archive, write_archive

ARRAYS = {
    "a/0": np.eye(2, 3, 1).T,
    "names": np.array([["é", "bc"]]),
    "one": np.array(3),
    "none": np.ones(0),
}


def saved(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def test_it_reads_and_writes_what_numpy_does(tmp_path):
    write_archive(tmp_path / "ours.npz", ARRAYS.items())
    np.savez(tmp_path / "theirs.npz", **ARRAYS)
    with zipfile.ZipFile(tmp_path / "theirs.npz", "a") as archive:
        archive.comment = _seal(tmp_path / "theirs.npz", archive)
    with read_archive(tmp_path / "theirs.npz") as ours, np.load(tmp_path / "ours.npz") as theirs:
        for found in (ours, theirs):
            np.testing.assert_equal(dict(found), ARRAYS)


def test_it_is_read_from_memory_where_the_file_is_not(tmp_path):
    write_archive(path := tmp_path / "a.npz", ARRAYS.items())
    contents = memoryview(path.read_bytes())
    path.unlink()
    with read_archive(path, contents) as found:
        np.testing.assert_equal(dict(found), ARRAYS)


def test_one_with_good_checksums_is_damaged_if_it_was_moved_or_rewritten(tmp_path):
    write_archive(path := tmp_path / "a.npz", ARRAYS.items())
    (tmp_path / "other").mkdir()
    for copy in (tmp_path / "b.npz", tmp_path / "other/a.npz"):
        copy.write_bytes(path.read_bytes())
        assert not is_intact(copy)
    assert is_intact(path)
    np.savez(path, **ARRAYS | {"one": np.zeros(2)})
    assert not is_intact(path)


def test_one_that_fills_the_disk_gives_the_room_back(tmp_path):
    def arrays():
        yield "first", np.zeros(8)
        raise OSError(28, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        write_archive(tmp_path / "moments.npz", arrays())
    assert not list(tmp_path.iterdir())


def test_a_changed_byte_is_damage_or_changes_nothing(tmp_path):
    write_archive(path := tmp_path / "a.npz", [("a", np.arange(4))])
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :])
        with contextlib.suppress(DamagedArchiveError), read_archive(path) as arrays:
            assert arrays["a"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("member", "compression"),
    [
        (saved(np.array([print], object)), zipfile.ZIP_STORED),
        (saved(np.ones(1)).replace(b"(1,), }" + b" " * 8, b"(100000000,), }"), zipfile.ZIP_STORED),
        (saved(np.zeros(1 << 18)), zipfile.ZIP_DEFLATED),
    ],
    ids=["a pickle", "a shape that it does not hold", "compressed"],
)
def test_it_runs_no_code_and_takes_no_more_memory_than_the_file_backs(tmp_path, member, compression):
    with zipfile.ZipFile(tmp_path / "a.npz", "w", compression) as archive:
        archive.writestr("a.npy", member)
        archive.comment = _seal(tmp_path / "a.npz", archive)
    tracemalloc.start()
    try:
        assert not is_intact(tmp_path / "a.npz")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
