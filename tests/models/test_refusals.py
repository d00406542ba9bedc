"""What Skerry cannot run rightly, it refuses by name."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
import torch

from skerry.checkpoints import open_checkpoint
from skerry.errors import SkerryError
from skerry.models import build_model, check_config, check_metadata
from tests.models.editing import ABSENT, edited, export, exported_tensors, write_plain_gguf
from tests.models.running import load
from tests.models.variants.llama import LLAMA3, YARN


def with_metadata(checkpoint, changes):
    return replace(
        checkpoint, metadata={k: v for k, v in {**checkpoint.metadata, **changes}.items() if v is not ABSENT}
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "architecture mamba .* granitemoe, .*llama"),
        ({"model_type": ABSENT}, "model_type is not set"),
        ({"model_type": ["llama"]}, "model_type .* must be a string"),
        ({"model_type": "olmoe", "clip_qkv": 8.0}, "clip_qkv = 8"),
        ({"model_type": "minimax_m2", "rotary_dim": 130}, "rotating 130 of a head's 128"),
        ({"hidden_act": "gelu"}, "activation gelu .* silu"),
        ({"sliding_window": 64}, "sliding window"),
        ({"is_causal": False}, "not causal"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}, "per_layer_config"),
        ({"scoring_func": "sigmoid"}, "scoring_func = sigmoid"),
        ({"num_hidden_layers": 1000, "num_local_experts": 300}, "1000 layers with 300 experts"),
        ({"hidden_act": "\x1b[2J" + "x" * 9999}, r"activation \\x1b\[2Jx{1,400} \.\.\. x{1,400} is not"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantization method bitsandbytes"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE type dynamic .* default, linear, llama3, yarn"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "RoPE type longrope"),
        ({"rope_parameters": {"full_attention": YARN}}, "each type of layer"),
        ({"rope_parameters": YARN, "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor is not set"),
        ({"rope_parameters": LLAMA3 | {"high_freq_factor": 0.5}}, "below low_freq_factor"),
        ({"rope_parameters": YARN | {"rope_theta": 1}}, "rope_theta is 1,"),
        ({"rope_scaling": "yarn"}, "rope_scaling .* must be a JSON object"),
        ({"hidden_size": "192"}, "hidden_size is '192', but must be a whole number"),
        ({"num_hidden_layers": True}, "num_hidden_layers is True"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"num_attention_heads": 10}, r"hidden_size \(192\) is not a multiple of num_attention_heads"),
        ({"num_key_value_heads": 3}, "not a multiple of num_key_value_heads"),
        ({"head_dim": 47}, "head size of 47"),
        ({"head_dim": 2**30}, "head_dim is 1073741824"),
        ({"num_experts_per_tok": 8}, "only 7 experts"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is nan"),
        ({"residual_multiplier": float("inf")}, "residual_multiplier is inf"),
        ({"logits_scaling": 0}, "logits_scaling is 0"),
        ({"tie_word_embeddings": "false"}, "must be true or false"),
    ],
    ids=lambda value: f"{value!s:.60}",
)
def test_configs_are_refused_with_or_without_weights(tiny, changes, message):
    checkpoint = with_metadata(open_checkpoint(tiny("granite").folder), changes)
    with pytest.raises(SkerryError, match=rf"config\.json: .*{message}"):
        check_config(checkpoint.metadata)
    with pytest.raises(SkerryError, match=message):
        build_model(checkpoint)


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("llama", {"num_hidden_layers": 4}, r"needs the tensor model\.layers\.3\."),
        ("llama", {"num_hidden_layers": 2}, r"does not use model\.layers\.2\..* and 6 more"),
        ("llama", {"vocab_size": 400}, r"embed_tokens.weight has the shape \[331, 192\].* \[400, 192\]"),
        ("llama", {"num_key_value_heads": 4}, "k_proj.weight has the shape"),
        ("llama", {"attention_bias": True}, "needs the tensor .*q_proj.bias"),
        ("llama-biases", {"mlp_bias": ABSENT}, "does not use .*mlp.*bias"),
        ("deepseek-v3", {"sliding_window": 64}, "sliding window"),
        ("glm4-moe", {"n_group": 5}, "not a multiple of n_group"),
        ("glm4-moe", {"n_group": 12, "topk_group": 3}, "fewer than 2 experts in a group"),
        ("glm4-moe", {"topk_group": 5}, "only 4 groups"),
        ("glm4-moe", {"num_experts_per_tok": 7}, "only 6 experts"),
        ("glm4-moe", {"use_qk_norm": False}, "does not use .*k_norm"),
        ("gpt-oss", {"layer_types": ["full_attention"] * 2}, "2 items, but there are 3 layers"),
        ("gpt-oss", {"layer_types": ["chunked"] * 3}, "layer type chunked"),
        ("granite", {"tie_word_embeddings": False}, "needs the tensor lm_head.weight"),
        ("granite", {"num_local_experts": 4000}, "router.layer.weight has the shape"),
        ("granite", {"intermediate_size": 80}, "input_linear.weight has the shape"),
    ],
    ids=str,
)
def test_configs_that_the_tensors_do_not_back(tiny, variant, changes, message):
    with pytest.raises(SkerryError, match=f"tiny-{variant}.*{message}"):
        build_model(with_metadata(open_checkpoint(tiny(variant).folder), changes))


def test_an_expert_that_is_missing(tiny, tmp_path):
    def split(tensors):
        module = "model.layers.1.block_sparse_moe"
        for index, rows in enumerate(tensors.pop(f"{module}.output_linear.weight")[:-1]):
            tensors[f"{module}.experts.{index}.w2.weight"] = rows

    with pytest.raises(SkerryError, match=r"needs the tensor .*experts\.6\.w2"):
        load(edited(tiny("granite").folder, tmp_path, split))


@pytest.mark.parametrize("dtype", [torch.int32, torch.float8_e4m3fn])
def test_codes_in_a_tensor_that_is_not_named_as_a_weight(tiny, tmp_path, dtype):
    def retype(tensors):
        tensors["model.layers.0.self_attn.sinks"] = torch.ones(4).to(dtype)

    with pytest.raises(SkerryError, match=r"sinks is (I32|F8_E4M3), but must hold floats"):
        load(edited(tiny("gpt-oss").folder, tmp_path, retype))


@pytest.fixture(scope="module")
def llama_gguf(tiny, tmp_path_factory):
    return open_checkpoint(export(load(tiny("llama-yarn").folder), tmp_path_factory.mktemp("gguf") / "llama.gguf"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "gemma3"}, "architecture gemma3 .* granitemoe, .*llama"),
        ({"general.architecture": ABSENT}, "general.architecture is not set"),
        ({"general.type": "adapter"}, "type adapter .* whole models"),
        ({"llama.rope.dimension_sections": np.ones(4097, np.uint8)}, "a list of up to 4096 items"),
        ({"llama.expert_count": 8}, "expert_used_count is not set"),
        ({"llama.nextn_predict_layers": 3}, "leaves none of the 3 layers"),
        ({"llama.attention.sliding_window": 64}, "sliding window"),
        ({"llama.attention.value_length": 32}, "value size of 32"),
        ({"llama.attention.head_count": np.array([4, 4, 2])}, "head_count .* must be a whole number"),
        ({"llama.rope.scaling.type": "longrope"}, "RoPE type longrope .* none, linear, yarn"),
        ({"llama.rope.scaling.yarn_ext_factor": 0.5}, "yarn_ext_factor"),
        ({"llama.rope.dimension_count": 24}, "rotating 24 of a head's 48"),
        ({"llama.block_count": ABSENT}, "llama.block_count is not set"),
        ({"llama.block_count": 2}, r"does not use blk\.2\."),
    ],
    ids=str,
)
def test_gguf_headers(llama_gguf, changes, message):
    with pytest.raises(SkerryError, match=rf"llama\.gguf: .*{message}"):
        build_model(with_metadata(llama_gguf, changes))


@pytest.mark.parametrize(("key", "name"), [("general.architecture", "gemma3"), ("llama.rope.scaling.type", "longrope")])
def test_gguf_headers_before_a_download(llama_gguf, key, name):
    check_metadata(llama_gguf.metadata, "a/b.gguf")
    with pytest.raises(SkerryError, match=rf"a/b\.gguf: .*{name} is not supported. Supported"):
        check_metadata({**llama_gguf.metadata, key: name}, "a/b.gguf")


@pytest.mark.parametrize("divisors", [np.zeros(24), np.full(24, np.nan), np.ones(23)])
def test_bad_rope_divisors(tiny, tmp_path, divisors):
    model = load(tiny("llama").folder)
    tensors = exported_tensors(model) | {"rope_freqs.weight": np.float32(divisors)}
    with pytest.raises(SkerryError, match=r"rope_freqs\.weight"):
        load(write_plain_gguf(tmp_path / "model.gguf", model.gguf_metadata(), tensors))


def test_no_value_of_any_key_raises_anything_else_or_gives_a_rotation_that_is_not_finite(tiny, llama_gguf):
    values = [None, -1, 0, 1, 0.5, 1e-30, 1e30, 2**31 - 1, 10**400, float("nan"), "", "x", [], {"a": 1}, True]
    variants = [
        "glm4-moe",
        "gpt-oss",
        "minimax-m2",
        "qwen2-moe-windows-dense-layers",
        "granite",
        "llama-llama3",
        "llama-yarn-tuned",
        "llama-yarn-mscale",
    ]
    for checkpoint in [llama_gguf, *(open_checkpoint(tiny(variant).folder) for variant in variants)]:
        rope = checkpoint.metadata.get("rope_parameters", {})
        edits = [{key: value} for key in checkpoint.metadata for value in values]
        edits += [{"rope_parameters": rope | {key: value}} for key in rope for value in values]
        for changes in edits:
            with contextlib.suppress(SkerryError):
                rotation = build_model(with_metadata(checkpoint, changes)).decoder.blocks[0].attention.heads.rotation
                assert np.isfinite(rotation.table(np.array([511]))).all(), changes


def test_a_rotated_share_of_nothing_is_not_taken_for_the_default(tiny, tmp_path):
    with pytest.raises(SkerryError, match="partial_rotary_factor is 0"):
        load(edited(tiny("glm4-moe").folder, tmp_path, rope_parameters={"partial_rotary_factor": 0}))
