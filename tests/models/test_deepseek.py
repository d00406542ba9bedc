"""What is particular to DeepSeek-V2 and V3. Their variants also take the tests that all architectures share."""

import gguf
import pytest
from safetensors.numpy import load_file

from skerry.errors import SkerryError
from tests.models.editing import edited, exported_tensors, write_plain_gguf
from tests.models.running import assert_same_logits, load, torch_logits


def test_runs_an_older_gguf_with_one_expansion(tiny, tmp_path):
    saved = tiny("deepseek-v2-lite")
    model, stored = load(saved.folder), load_file(saved.folder / "model.safetensors")
    tensors, metadata = exported_tensors(model), model.gguf_metadata()
    for layer in range(3):
        del tensors[f"blk.{layer}.attn_k_b.weight"], tensors[f"blk.{layer}.attn_v_b.weight"]
        tensors[f"blk.{layer}.attn_kv_b.weight"] = stored[f"model.layers.{layer}.self_attn.kv_b_proj.weight"]
    for kind in ("key", "value"):
        metadata[f"deepseek2.attention.{kind}_length"] = metadata.pop(f"deepseek2.attention.{kind}_length_mla")
    metadata["deepseek2.attention.head_count_kv"] = gguf.GGUFValue(4, gguf.GGUFValueType.UINT32)
    assert_same_logits(torch_logits(load(write_plain_gguf(tmp_path / "old.gguf", metadata, tensors))), saved.logits)


def test_runs_as_kimi_k2_and_skips_the_prediction_layer(tiny, tmp_path):
    def add_prediction_layer(tensors):
        tensors["model.layers.3.eh_proj.weight"] = tensors["lm_head.weight"]

    saved = tiny("deepseek-v3")
    folder = edited(saved.folder, tmp_path, add_prediction_layer, model_type="kimi_k2", num_nextn_predict_layers=1)
    assert_same_logits(torch_logits(load(folder)), saved.logits)


def test_caches_one_latent_for_each_token(tiny):
    assert load(tiny("deepseek-v3").folder).decoder.cache_bytes_per_token == 3 * (72 + 12) * 2


@pytest.mark.parametrize(
    "change", [{"scoring_func": "sigmoid"}, {"topk_method": "other"}, {"moe_layer_freq": 2}, {"norm_topk_prob": True}]
)
def test_refuses_routing_that_it_does_not_compute(tiny, tmp_path, change):
    with pytest.raises(SkerryError, match=next(iter(change))):
        load(edited(tiny("deepseek-v2-lite").folder, tmp_path, **change))
