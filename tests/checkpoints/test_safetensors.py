import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from skerry.checkpoints import open_checkpoint, read_json
from skerry.errors import SkerryError
from skerry.formats import dequantize
from tests.checkpoints.files import (
    ARRAYS,
    INDEX,
    SHARDS,
    as_bytes,
    contents,
    raw_safetensors,
    save_files,
    sharded_model,
)

CONFIG = {"config.json": b"{}"}
WEIGHTS = safetensors.numpy.save(ARRAYS)


def entry(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def test_agrees_with_the_safetensors_package(tmp_path):
    arrays = {**ARRAYS, "brain": np.arange(5).astype(ml_dtypes.bfloat16), "scalar": np.array(2.5, np.float32)}
    files = {**CONFIG, "model.safetensors": safetensors.numpy.save(arrays, {"format": "pt"})}
    checkpoint = open_checkpoint(save_files(tmp_path / "mon modèle", files))
    assert (checkpoint.kind, set(checkpoint.tensors)) == ("huggingface", set(arrays))
    for name, stored in checkpoint.tensors.items():
        expected = np.atleast_1d(arrays[name]).astype(np.float32)
        np.testing.assert_array_equal(dequantize(stored.format, stored.read()), expected, strict=True)


def test_data_at_an_odd_offset(tmp_path):
    header = json.dumps({"w": entry()}).encode().ljust(101)
    save_files(tmp_path, {**CONFIG, "model.safetensors": raw_safetensors(header, np.float32([1.5, -2]).tobytes())})
    stored = open_checkpoint(tmp_path).tensors["w"]
    assert stored.offset % 2 == 1
    assert dequantize(stored.format, stored.read()).tolist() == [1.5, -2]


@pytest.mark.parametrize(
    "files",
    [
        {**sharded_model(), "consolidated.safetensors": b"junk"},
        {**CONFIG, "model.safetensors": WEIGHTS, "consolidated.safetensors": b"junk", "m.gguf": b"junk"},
        {**CONFIG, "model.safetensors": WEIGHTS, INDEX: b"stale", "pytorch_model.bin": b"junk"},
        {**CONFIG, "weights.safetensors": WEIGHTS, "._weights.safetensors": b"junk"},
    ],
)
def test_strays_are_ignored(tmp_path, files):
    assert contents(open_checkpoint(save_files(tmp_path, files))) == as_bytes(ARRAYS)


def test_an_index_may_place_tensors_in_the_wrong_shard(tmp_path):
    """transformers reads only the names of the files from it."""
    files = sharded_model() | index(a=SHARDS["b"], b=SHARDS["a"])
    assert contents(open_checkpoint(save_files(tmp_path, files))) == as_bytes(ARRAYS)


@pytest.mark.posix
def test_shards_may_be_links_to_elsewhere(tmp_path):
    (tmp_path / "snapshot").mkdir()
    for blob in save_files(tmp_path / "blobs", sharded_model()).iterdir():
        (tmp_path / "snapshot" / blob.name).symlink_to(blob)
    assert contents(open_checkpoint(tmp_path / "snapshot")) == as_bytes(ARRAYS)


def index(**shards):
    return {INDEX: json.dumps({"weight_map": shards}).encode()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({SHARDS["b"]: None}, f"{SHARDS['b']} is missing"),
        ({SHARDS["b"]: WEIGHTS}, "'a' is also in"),
        ({SHARDS["b"]: b"version https://git-lfs.github.com/spec/v1\n"}, "Git LFS pointer"),
        (index(a="../model.safetensors"), "outside its folder"),
        (index(a="/model.safetensors"), "outside its folder"),
        (index(a="..\\model.safetensors"), "outside its folder"),
        (index(a="C:model.safetensors"), "outside its folder"),
        (index(a="\\\\host\\share\\model.safetensors"), "outside its folder"),
        (index(a="inner/../../model.safetensors"), "outside its folder"),
        (index(a="model\0.safetensors"), "outside its folder"),
        (index(a="x" * 256), "longer than 255"),
        (index(a=SHARDS["a"], b="./" + SHARDS["a"]), "'a' is also in"),
        (index(a=1), "weight_map"),
        (index(c=SHARDS["a"]), "lacks tensor 'c'"),
        ({INDEX: None}, f"no {INDEX}"),
        ({INDEX: None, SHARDS["a"]: None}, f"no {INDEX}"),
        ({"config.json": None}, "no config.json"),
        ({"config.json": b"{,}"}, "config.json.*valid JSON"),
        ({"config.json": b"[" * 100_000}, "config.json.*valid JSON"),
        ({"config.json": b'{"a": ' + b"[" * 32 + b"]" * 32 + b"}"}, "config.json.*nested more than 32"),
        ({"config.json": b'{"transformers_weights": "other.safetensors"}'}, "transformers_weights"),
        ({"config.json": b"[]"}, "not an object"),
        ({**dict.fromkeys([INDEX, *SHARDS.values()]), "pytorch_model.bin": b"x"}, "pickled"),
        ({"config.json": None, "adapter_config.json": b"{}"}, "adapter"),
        (dict.fromkeys(sharded_model()), "no model weights"),
    ],
)
def test_bad_folder_is_refused(tmp_path, change, message):
    save_files(tmp_path, {name: content for name, content in (sharded_model() | change).items() if content})
    with pytest.raises(SkerryError, match=message):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (WEIGHTS[:-1], "truncated"),
        (WEIGHTS[:20], "truncated"),
        (b"\xff" * 64, "header claims"),
        (raw_safetensors({"w": entry("C64")}), "'w' as C64.*BF16"),
        (raw_safetensors({"w": entry("F8_E5M2", [8])}), "'w' as F8_E5M2"),
        (raw_safetensors({"w": entry(shape=[3])}), "8 bytes"),
        (WEIGHTS[:-9] + b"\r" + WEIGHTS[-9:], "1 bytes more than its header"),
        (raw_safetensors({}, b""), "no tensors"),
        (raw_safetensors({"w": entry(shape=[-1, -2])}), "no valid"),
        (raw_safetensors({"w": entry(shape=[2.0])}), "no valid"),
        (raw_safetensors({"w": entry(offsets=[-8, 0])}), "no valid"),
        (raw_safetensors({"w": entry(), "v": entry(offsets=[4, 12])}), "overlap"),
        (raw_safetensors(b'{"w": {}, "w": {}}'), "twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_file_is_refused_by_name_and_cause(tmp_path, content, message):
    with pytest.raises(SkerryError, match=rf"model\.safetensors.*{message}"):
        open_checkpoint(save_files(tmp_path, {**CONFIG, "model.safetensors": content}))


def test_one_file_of_a_folder_points_to_the_folder(tmp_path):
    with pytest.raises(SkerryError, match="Give its folder"):
        open_checkpoint(save_files(tmp_path, sharded_model()) / SHARDS["a"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "c.json").write_bytes('{\r\n"é": 1\r\n}\r\n'.encode(encoding))
    assert read_json(tmp_path / "c.json") == {"é": 1}
    with pytest.raises(SkerryError, match=r"absent\.json: (No such file|The system cannot find|File not found)"):
        read_json(tmp_path / "absent.json")
