"""How a model's bytes are laid out in files, and how those were saved, changes no logit."""

import numpy as np
import pytest

import skerry
from skerry.checkpoints import open_checkpoint
from tests.layouts.make_fixtures import FIXTURES
from tests.models.editing import export
from tests.models.running import TOKENS, assert_same_logits, load


def logits(path, tokens=TOKENS):
    with skerry.load(path, threads=1) as model:
        return model.logits(tokens)


def shift_by_a_byte(source, target):
    stored = source.read_bytes()
    size = int.from_bytes(stored[:8], "little")
    target.write_bytes((size + 1).to_bytes(8, "little") + stored[8 : 8 + size] + b" " + stored[8 + size :])


def test_shards_at_odd_offsets_with_json_from_a_windows_editor(tiny, tmp_path):
    folder = tmp_path / "mon modèle [1]"
    tiny("granite").reference.save_pretrained(folder, max_shard_size="2MB")
    for path in folder.iterdir():
        if path.suffix == ".json":
            path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
        else:
            shift_by_a_byte(path, path)
    tensors = open_checkpoint(folder).tensors.values()
    assert len({tensor.path for tensor in tensors}) > 2 and all(tensor.offset % 2 for tensor in tensors)
    assert_same_logits(logits(folder), tiny("granite").logits)


@pytest.mark.parametrize("fixture", ["gptq_ordered", "awq", "ct_w4a16_asymmetric", "fp8_block", "mxfp4"])
def test_quantized_tensors_at_odd_offsets(tmp_path, fixture):
    shift_by_a_byte(FIXTURES / fixture / "model.safetensors", tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((FIXTURES / fixture / "config.json").read_bytes())
    for ours, usual in zip(load(tmp_path).decoder.weights, load(FIXTURES / fixture).decoder.weights, strict=True):
        np.testing.assert_array_equal(ours.floats(), usual.floats())


@pytest.mark.parametrize("layout", [{"alignment": 16}, {"alignment": 64}, {"split_max_tensors": 9}], ids=str)
def test_gguf_with_another_alignment_or_in_shards(tiny, tmp_path, layout):
    export(load(tiny("granite").folder), tmp_path / "mon modèle.gguf", **layout)
    assert_same_logits(logits(max(tmp_path.iterdir())), tiny("granite").logits)
