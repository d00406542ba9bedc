"""Each layout gives the very weights that its own tool dequantizes."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import FP8Embedding

from skerry.checkpoints import open_checkpoint
from skerry.layouts import plain_tensors
from skerry.weights import row_count
from tests.layouts.make_fixtures import FIXTURES, RECIPES, digest
from tests.layouts.support import config_of, edited, weights


def assert_as_the_tool_reads(fixture, folder):
    found = weights(folder)
    if fixture == "mxfp4":  # unquantized, gpt-oss stores its experts as [inputs, outputs]
        experts = [name for name in found if ".experts." in name and name.endswith(".weight")]
        found |= {name.removesuffix(".weight"): found.pop(name).swapaxes(1, 2) for name in experts}
    expected = json.loads((FIXTURES / fixture / "expected.json").read_text())["digests"]
    assert {name: digest(weight) for name, weight in found.items()} == expected


@pytest.mark.parametrize("fixture", RECIPES)
def test_weights_are_exact(fixture):
    assert_as_the_tool_reads(fixture, FIXTURES / fixture)


@pytest.mark.parametrize("fixture", RECIPES)
def test_any_range_of_rows_can_be_read(fixture):
    for part in plain_tensors(open_checkpoint(FIXTURES / fixture)).values():
        if (count := row_count(part)) > 16:
            whole = part.rows(0, count)
            for first, stop in ((0, 1), (3, 13), (11, count - 2), (count - 1, count)):
                np.testing.assert_array_equal(part.rows(first, stop), whole[first:stop], strict=True)


@pytest.mark.parametrize(
    ("fixture", "file", "settings"),
    [
        ("gptq_ordered", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True, "sym": True}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}),
    ],
)
def test_settings_in_a_file_of_their_own(tmp_path, fixture, file, settings):
    config = config_of(fixture)
    del config["quantization_config"]
    (edited(tmp_path, fixture) / "config.json").write_text(json.dumps(config))
    (tmp_path / file).write_text(json.dumps(settings), "utf-8-sig")
    assert_as_the_tool_reads(fixture, tmp_path)


def test_gptq_v2_holds_true_zero_points(tmp_path):
    """AutoRound's own packing is GPTQ v2's."""
    settings = {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}
    assert_as_the_tool_reads("auto_round_gptqmodel", edited(tmp_path, "auto_round_gptqmodel", **settings))


@pytest.mark.parametrize("by_word", [None, "gptqmodel:2.2.0", "gptqmodel:7.7.0"])
def test_gptq_v1_zero_point_of_0_wraps_round(tmp_path, by_word):
    def true_zeros(words):
        return torch.randint(-(2**31), 2**31, words.shape, generator=torch.Generator().manual_seed(0)).int()

    def less_one(words):
        words = true_zeros(words)
        return words - 0x11111111 if by_word else sum(((words >> at) - 1 & 15) << at for at in range(0, 32, 4))

    meta = {"quantizer": [by_word]} if by_word else None
    v1 = weights(edited(tmp_path / "1", "gptq_ordered", {"qzeros": less_one}, sym=False, meta=meta))
    v2 = weights(edited(tmp_path / "2", "gptq_ordered", {"qzeros": true_zeros}, sym=False, checkpoint_format="gptq_v2"))
    np.testing.assert_equal(v1, v2)


def test_g_idx_counts_whatever_the_config_says(tmp_path):
    assert_as_the_tool_reads("gptq_ordered", edited(tmp_path, "gptq_ordered", desc_act=False))


def test_each_module_takes_the_most_specific_config_group(tmp_path):
    (dynamic,) = config_of("ct_w8a8_dynamic")["quantization_config"]["config_groups"].values()
    groups = {
        "name": dynamic | {"targets": ["model.layers.0.mlp.up_proj"]},
        "pattern": dynamic | {"targets": [r"re:.*\.mlp\."], "input_activations": None},
        "class": dynamic,
    }
    parts = plain_tensors(open_checkpoint(edited(tmp_path, "ct_w8a8_dynamic", config_groups=groups)))
    modules = ("mlp.up_proj", "mlp.down_proj", "self_attn.q_proj")
    assert [parts[f"model.layers.0.{module}.weight"].format.name for module in modules] == ["W8A8", "W8A16", "W8A8"]


def test_fp8_scales_may_be_exponents(tmp_path):
    def exponents(scales):
        return scales.to(torch.float8_e8m0fnu)

    stored = weights(edited(tmp_path / "1", "fp8_fused", {"scale_inv": exponents}, scale_fmt="ue8m0"))
    widened = weights(edited(tmp_path / "2", "fp8_fused", {"scale_inv": lambda scales: exponents(scales).float()}))
    np.testing.assert_equal(stored, widened)


def test_the_shards_of_an_fp8_table_share_its_scale(tmp_path):
    torch.manual_seed(0)
    table = FP8Embedding(300, 8)
    table.weight.data, table.weight_scale.data = torch.randn(300, 8).to(torch.float8_e4m3fn), torch.tensor([0.37])
    name = "ple.ngram_embedding"
    shards = {f"{name}.shard_{number}.weight": rows.clone() for number, rows in enumerate(table.weight.data.split(200))}
    save_file(
        shards | {f"{name}.weight_scale": table.weight_scale.data}, edited(tmp_path, "fp8_block") / "model.safetensors"
    )
    np.testing.assert_array_equal(np.concatenate(list(map(weights(tmp_path).get, shards))), table(torch.arange(300)))
