"""The seals and locks that every kind of entry shares."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import platformdirs
import pytest

from skerry import SkerryError
from skerry.disk_cache import cache_folder, files
from skerry.disk_cache.locks import InUse, locked
from skerry.quantization.calibration.archives import is_intact, read_archive, write_archive


def damaged_forms(whole):
    yield from (whole[:size] for size in range(len(whole)))
    for place, byte in enumerate(whole):
        yield from (whole[:place] + bytes([byte ^ bit]) + whole[place + 1 :] for bit in (1, 8, 128))


@pytest.mark.parametrize("contents", [b"", b"some contents"])
def test_no_damage_and_no_other_name_passes_a_seal(tmp_path, contents):
    files.save(path := tmp_path / "new" / "entry", contents)
    assert files.is_sealed(path) and files.load(path) == contents
    whole = path.read_bytes()
    assert files.load(path.rename(tmp_path / "other")) is None
    for damaged in (*damaged_forms(whole), whole + b"\0"):
        path.write_bytes(damaged)
        assert not files.is_sealed(path) and files.load(path) is None


def test_a_file_that_is_sealed_as_a_stream_appears_only_whole(tmp_path):
    path, contents = tmp_path / "entry", np.random.default_rng(0).bytes(3 << 20 | 5)
    with files.sealing(path) as file:
        file.write(contents)
        assert not path.exists()
    with pytest.raises(KeyboardInterrupt), files.sealing(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert files.is_sealed(path) and files.load(path) == contents
    assert list(tmp_path.iterdir()) == [path]


def test_an_archive_that_passes_for_intact_has_all_its_arrays(tmp_path):
    arrays = {"first": [1, 2], "second": [3]}
    write_archive(path := tmp_path / "a.npz", [(name, np.array(values, np.int8)) for name, values in arrays.items()])
    assert is_intact(path)
    for damaged in damaged_forms(path.read_bytes()):
        path.write_bytes(damaged)
        if is_intact(path):
            with read_archive(path) as found:
                assert {name: values.tolist() for name, values in found.items()} == arrays


def test_holders_take_turns_though_each_removes_the_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("skerry.disk_cache.locks._POLL_SECONDS", 0.001)
    folder = tmp_path / "entry"

    def use(_):
        with locked(folder, lambda: None):
            (folder / "mine").touch(exist_ok=False)
            time.sleep(0.001)
            (folder / "mine").unlink()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(use, range(60)))
    assert not folder.exists()
    with locked(folder, None), pytest.raises(InUse), locked(folder, None):
        pass


def test_a_user_with_no_home_is_told_what_to_set(monkeypatch):
    def no_home(name):
        raise RuntimeError("could not determine the home directory")

    monkeypatch.delenv("SKERRY_CACHE")
    monkeypatch.setattr(platformdirs, "user_cache_dir", no_home)
    with pytest.raises(SkerryError, match="Set SKERRY_CACHE"):
        cache_folder()
