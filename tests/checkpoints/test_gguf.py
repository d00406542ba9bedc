import os
import struct

import gguf
import numpy as np
import pytest

from skerry.checkpoints import open_checkpoint
from skerry.errors import SkerryError
from tests.checkpoints.files import WORDS, as_bytes, contents, key, raw_gguf, save_gguf, string, tensor


@pytest.mark.parametrize("alignment", [None, 16, 64])
def test_agrees_with_the_gguf_package(tmp_path, alignment):
    path = tmp_path / "modèle [1].gguf"
    written = save_gguf(path, alignment)
    checkpoint, oracle = open_checkpoint(str(path)), gguf.GGUFReader(path)
    assert contents(checkpoint) == as_bytes(written)
    for expected in oracle.tensors:
        stored = checkpoint.tensors[expected.name]
        assert (stored.format.name, stored.offset) == (expected.tensor_type.name, expected.data_offset)
        assert stored.shape == tuple(reversed(expected.shape.tolist()))
    values = {name: list(value) if name.startswith("many") else value for name, value in checkpoint.metadata.items()}
    assert values == {name: field.contents() for name, field in oracle.fields.items() if not name.startswith("GGUF.")}
    assert checkpoint.metadata["many.INT16"].dtype == np.int16
    words = checkpoint.metadata["many.STRING"]
    assert (len(words), words[-1], words[1:3]) == (len(WORDS), WORDS[-1], WORDS[1:3])


def test_version_2_and_a_scalar(tmp_path):
    (tmp_path / "m").write_bytes(raw_gguf(tensors=[tensor(dimensions=())], version=2))
    assert open_checkpoint(tmp_path / "m").tensors["w"].read().shape == (4,)


def test_a_tensor_with_no_elements_is_left_out(tmp_path):
    (tmp_path / "m").write_bytes(raw_gguf(tensors=[tensor(b"none", (8, 0)), tensor()]))
    assert list(open_checkpoint(tmp_path / "m").tensors) == ["w"]


def array(element, count):
    return key(b"k", 9, struct.pack("<IQ", element, count))


def alignment(value):
    return key(b"general.alignment", 4, struct.pack("<I", value))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"GGUF\3", "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><title>404</title>", "HTML"),
        (b"PK\3\4 a zip archive", "not a GGUF"),
        (raw_gguf(version=1), "version 1"),
        (raw_gguf(version=4), "version 4"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "claims .* tensors"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60), "claims .* keys"),
        (b"GGUF" + struct.pack("<IQQ", 3, 1000, 0), "truncated"),
        (raw_gguf([array(8, 2**63)]), "claims .* strings"),
        (raw_gguf([array(8, 100_000)]), "truncated"),
        (raw_gguf([array(8, 2) + struct.pack("<Q", 2**64 - 1)]), "truncated"),
        (raw_gguf([array(6, 2**63)]), "truncated"),
        (raw_gguf([array(9, 1)]), "array of arrays"),
        (raw_gguf([key(b"k", 77, b"")]), "unknown type 77"),
        (raw_gguf([key(b"k", 0, b"1")] * 2), "'k' appears twice"),
        (raw_gguf([alignment(0)]), "power of two"),
        (raw_gguf([alignment(24)]), "power of two"),
        (raw_gguf([key(b"split.count", 8, string(b"2"))]), "not an integer"),
        (raw_gguf(tensors=[tensor(), tensor(offset=32)]), "'w' appears twice"),
        (raw_gguf(tensors=[tensor(dimensions=(9,)), tensor(b"v", offset=32)]), "'w' and 'v' overlap"),
        (raw_gguf(tensors=[tensor(offset=256)]), "truncated.*'w' ends at"),
        (raw_gguf(tensors=[tensor(dimensions=(2**63, 2**63))]), "'w' ends at"),
        (raw_gguf(tensors=[tensor(offset=4)]), "not aligned"),
        (raw_gguf(tensors=[tensor(dimensions=(32,), kind=1), tensor(b"v", offset=128)]), "128 bytes, but F16"),
        (raw_gguf(tensors=[tensor(dimensions=(1,) * 5)]), "5 dimensions"),
        (raw_gguf(tensors=[tensor(dimensions=(128, 2), kind=12)]), "rows of 128.*Q4_K"),
        (raw_gguf(tensors=[tensor(dimensions=(256,), kind=34)]), "'w' as TQ1_0.*Q4_K"),
        (raw_gguf(tensors=[tensor(kind=999)]), "unknown type 999"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_file_is_refused_by_name_and_cause(tmp_path, content, message):
    (tmp_path / "bad.gguf").write_bytes(content)
    with pytest.raises(SkerryError, match=rf"bad\.gguf.*{message}"):
        open_checkpoint(tmp_path / "bad.gguf")


def test_big_endian_is_refused(tmp_path):
    save_gguf(tmp_path / "m.gguf", endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(SkerryError, match="big-endian"):
        open_checkpoint(tmp_path / "m.gguf")


def test_header_past_the_limit_is_refused_unread(tmp_path):
    (tmp_path / "m.gguf").write_bytes(raw_gguf([array(0, 2**28)]))
    os.truncate(tmp_path / "m.gguf", 2**29)
    with pytest.raises(SkerryError, match="limit of 128 MiB"):
        open_checkpoint(tmp_path / "m.gguf")


@pytest.mark.posix
def test_pipe_is_refused_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "m.gguf")
    with pytest.raises(SkerryError, match="not a regular file"):
        open_checkpoint(tmp_path / "m.gguf")


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_split_opens_from_any_shard_or_its_folder(tmp_path, small_first_shard):
    written = save_gguf(tmp_path / "m.gguf", split_max_tensors=6, small_first_shard=small_first_shard)
    shards = sorted(tmp_path.iterdir())
    for source in (*shards, tmp_path):
        checkpoint = open_checkpoint(source)
        assert (checkpoint.path, checkpoint.metadata["general.architecture"]) == (shards[0], "llama")
        assert contents(checkpoint) == as_bytes(written)


def test_split_with_a_shard_missing_renamed_or_misplaced(tmp_path):
    save_gguf(tmp_path / "m.gguf", split_max_tensors=9)
    first, second, third = sorted(tmp_path.iterdir())
    renamed = second.rename(tmp_path / "renamed.gguf")
    with pytest.raises(SkerryError, match=f"{second.name} is missing"):
        open_checkpoint(first)
    with pytest.raises(SkerryError, match="one of 3 shards"):
        open_checkpoint(renamed)
    second.write_bytes(third.read_bytes())
    with pytest.raises(SkerryError, match=f"{second.name}.*shard 2 of 3"):
        open_checkpoint(first)


def test_merged_file_keeps_a_split_count_of_zero(tmp_path):
    (tmp_path / "m.gguf").write_bytes(raw_gguf([key(b"split.count", 2, bytes(2))], [tensor()]))
    assert list(open_checkpoint(tmp_path / "m.gguf").tensors) == ["w"]


def test_folder_needs_exactly_one_model(tmp_path):
    for name in ("m-Q4_0.gguf", "mmproj-F16.gguf", "mtp-m-Q4_0.gguf", "._m-Q4_0.gguf"):
        (tmp_path / name).write_bytes(raw_gguf())
    (tmp_path / "config.json").write_text("{}")
    assert open_checkpoint(tmp_path).path.name == "m-Q4_0.gguf"
    (tmp_path / "m-Q8_0.gguf").write_bytes(raw_gguf())
    with pytest.raises(SkerryError, match=r"several.*m-Q4_0\.gguf, m-Q8_0\.gguf"):
        open_checkpoint(tmp_path)


def test_relative_path_survives_a_change_of_folder(tmp_path, monkeypatch):
    written = save_gguf(tmp_path / "m.gguf")
    monkeypatch.chdir(tmp_path)
    checkpoint = open_checkpoint("m.gguf")
    monkeypatch.chdir(tmp_path.parent)
    assert contents(checkpoint) == as_bytes(written)
