"""Whatever happens to a header, opening gives a checkpoint that reads in full, or a SkerryError."""

import json
import random

import pytest

from skerry.checkpoints import open_checkpoint
from skerry.checkpoints.gguf_header import StringArray
from skerry.errors import SkerryError
from tests.checkpoints.files import INDEX, SHARDS, raw_safetensors, save_files, save_gguf, sharded_model

EDGES = (0, 1, 8, 9, 32, 2**31, 2**32 - 1, 2**63 - 1, 2**63, 2**64 - 1)
ODD_JSON = (None, True, -1, 0, 2, 1.5, 10**30, "", ".", "F16", "\0", "\ud800", "x" * 300, [], [1] * 99, [[]], {})


def opens(source):
    try:
        checkpoint = open_checkpoint(source)
    except SkerryError:
        return False
    for stored in checkpoint.tensors.values():
        assert len(stored.read().tobytes()) == stored.nbytes > 0
    for value in checkpoint.metadata.values():
        if isinstance(value, StringArray):
            assert len(list(value)) == len(value)
    return True


def mutated_bytes(chance, content, header_size):
    content = bytearray(content)
    for _ in range(chance.randint(1, 2)):
        at, width = chance.randrange(header_size), chance.choice((4, 8))
        match chance.randrange(5):
            case 0 | 1:
                content[at : at + 1] = chance.randbytes(1)
            case 2:
                content[at : at + width] = chance.choice(EDGES).to_bytes(8, "little")[:width]
            case 3:
                content[at : at + chance.randrange(9)] = chance.randbytes(chance.randrange(9))
            case 4:
                del content[at:]
    return content


def mutated_json(chance, value):
    if not isinstance(value, dict | list) or chance.random() < 0.15:
        return chance.choice(ODD_JSON)
    copy = value.copy()
    at = chance.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[at] = mutated_json(chance, copy[at])
    return copy


@pytest.mark.parametrize("split", [0, 8])
def test_gguf_bytes(tmp_path, split):
    save_gguf(tmp_path / "m.gguf", split_max_tensors=split)
    path, chance, outcomes = max(tmp_path.iterdir()), random.Random(split), set()
    content = path.read_bytes()
    header_size = min(stored.offset for stored in open_checkpoint(path).tensors.values() if stored.path == path)
    for _ in range(1000):
        path.write_bytes(mutated_bytes(chance, content, header_size))
        outcomes.add(opens(path))
    assert outcomes == {True, False}


def test_gguf_cut_anywhere_is_refused(tmp_path):
    path = tmp_path / "m.gguf"
    save_gguf(path)
    content = path.read_bytes()
    end = max(stored.offset + stored.nbytes for stored in open_checkpoint(path).tensors.values())
    for size in range(end - 1, 0, -17):
        path.write_bytes(content[:size])
        assert not opens(path)


@pytest.mark.parametrize("name", [SHARDS["b"], INDEX, "config.json"])
def test_folder_bytes(tmp_path, name):
    files, chance = sharded_model(), random.Random(name)
    save_files(tmp_path, files)
    outcomes = {
        opens(save_files(tmp_path, {name: mutated_bytes(chance, files[name], len(files[name]))})) for _ in range(400)
    }
    assert outcomes == {True, False}


def test_folder_json(tmp_path):
    files, chance, outcomes = sharded_model(), random.Random(0), set()
    header = {"__metadata__": {"format": "pt"}, "b": {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]}}
    for _ in range(300):
        for change in (
            {SHARDS["b"]: raw_safetensors(mutated_json(chance, header))},
            {INDEX: json.dumps(mutated_json(chance, {"weight_map": SHARDS})).encode()},
        ):
            outcomes.add(opens(save_files(tmp_path, files | change)))
    assert outcomes == {True, False}
