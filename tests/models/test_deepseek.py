"""DeepSeek-V2 and V3. They take the tests that all architectures share, against an oracle that rounds the latent."""

import functools
import subprocess
import sys

import gguf
import pytest
from safetensors.numpy import load_file

from skerry.errors import SkerryError
from tests.latent_reference import latent_reference_logits
from tests.models import test_forward, test_gguf
from tests.models.conftest import Tiny
from tests.models.editing import edited, exported_tensors, write_plain_gguf
from tests.models.running import TOKENS, assert_same_logits, load, torch_logits
from tests.tiny import save_tiny

SHAPES = {
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-6,  # llama.cpp gives it to the latents' norms too
    "kv_lora_rank": 72,
    "q_lora_rank": 56,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 12,
    "v_head_dim": 24,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 80,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.5,
}
GROUPS = {"n_group": 4, "topk_group": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}

VARIANTS = {
    "deepseek-v2-lite": (
        "deepseek_v2",
        SHAPES | {"q_lora_rank": None, "rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    ),
    "deepseek-v2-groups": ("deepseek_v2", SHAPES | GROUPS | {"topk_method": "group_limited_greedy"}),
    "deepseek-v3": ("deepseek_v3", SHAPES | GROUPS | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
    "deepseek-v3-halves": (
        "deepseek_v3",
        SHAPES | GROUPS | {"rope_interleave": False, "rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
    ),
}

CONVERTIBLE = [name for name in VARIANTS if name != "deepseek-v3-halves"]
IN_LLAMA_CPP = [name for name in VARIANTS if name != "deepseek-v2-groups"]  # it ranks every group as V3 does


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    @functools.cache
    def saved(variant):
        (architecture, config), folder = VARIANTS[variant], tmp_path_factory.mktemp(variant)
        reference = save_tiny(folder, architecture, **config)
        return Tiny(folder, reference, latent_reference_logits(reference, TOKENS))

    return saved


@pytest.mark.parametrize("variant", VARIANTS)
def test_matches_transformers_in_any_step(tiny, make_executor, monkeypatch, variant):
    monkeypatch.setattr(test_forward, "reference_logits", latent_reference_logits)
    test_forward.test_whole_prompt(tiny, make_executor, variant)
    test_forward.test_chunks_then_token_by_token_across_a_page(tiny, make_executor, variant)
    test_forward.test_inside_a_ragged_batch(tiny, make_executor, variant)


def test_runs_what_llama_cpp_converted(tiny, llama_cpp, tmp_path):
    folders = [tiny(variant).folder for variant in CONVERTIBLE]
    subprocess.run([sys.executable, "-B", "-c", test_gguf.CONVERT, llama_cpp / "src", tmp_path, *folders], check=True)
    for index, variant in enumerate(CONVERTIBLE):
        assert_same_logits(torch_logits(load(tmp_path / f"{index}.gguf")), tiny(variant).logits)


@pytest.mark.parametrize("variant", IN_LLAMA_CPP)
def test_llama_cpp_runs_what_skerry_wrote(tiny, llama_cpp, tmp_path, variant):
    test_gguf.test_llama_cpp_runs_what_skerry_wrote(tiny, llama_cpp, tmp_path, variant)


@pytest.mark.parametrize("variant", VARIANTS)
def test_export_keeps_the_model_and_its_names(tiny, tmp_path, variant):
    test_gguf.test_export_keeps_the_model_and_its_names(tiny, tmp_path, variant)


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
