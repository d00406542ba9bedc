"""What is particular to Kimi Linear. Its variants also take the tests that all architectures share."""

import base64
import json

import gguf
import numpy as np
import pytest

import skerry
from skerry.planning import plan_formats
from skerry.rules import SCHEMES
from tests.llama_cpp import llama_cpp_logits, llama_quantize_types
from tests.models.editing import ABSENT, edited
from tests.models.running import PROMPT, TOKENS, assert_same_logits, load, torch_logits
from tests.models.variants.kimi import KIMI, PUBLISHED, TABLE
from tests.tiny import reference_logits, save_tiny


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Blocks of 256 divide the model's width but not a head's, as in the published model. It has a vocabulary."""
    folder = tmp_path_factory.mktemp("kimi")
    shapes = {"vocab_size": 514, "hidden_size": 256, "moe_intermediate_size": 256, "kv_lora_rank": 256}
    shapes |= {"qk_nope_head_dim": 32, "v_head_dim": 64, "num_experts": 4, "num_experts_per_tok": 4}
    reference = save_tiny(
        folder, "kimi_linear", **KIMI | PUBLISHED | shapes | {"linear_attn_config": TABLE | {"head_dim": 64}}
    )
    ranked = enumerate([*(bytes([byte]) for byte in range(256)), b"th", b"the"])
    (folder / "tiktoken.model").write_bytes(b"".join(b"%b %d\n" % (base64.b64encode(token), n) for n, token in ranked))
    added = {258: {"content": "[BOS]", "special": True}, 259: {"content": "[EOS]", "special": True}}
    settings = {"tokenizer_class": "TikTokenTokenizer", "bos_token": "[BOS]", "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"added_tokens_decoder": added}))
    return folder, reference


def test_the_published_names_and_keys(tiny, tmp_path):
    def publish(tensors):
        for name in [name for name in tensors if name.startswith("model.layers.0.block_sparse_moe")]:
            tensors[name.replace("block_sparse_moe", "mlp")] = tensors.pop(name)
        assert tensors["model.layers.0.self_attn.A_log"].shape == (1, 1, 4, 1)
        assert {"model.layers.0.mlp.up_proj.weight", "model.layers.1.block_sparse_moe.experts.0.w1.weight"} < {*tensors}

    dropped = ["layer_types", "mlp_layer_types", "linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim"]
    dropped += ["max_position_embeddings", "num_local_experts", "num_experts_per_tok", "n_shared_experts", "n_group"]
    keys = {"model_max_length": 400, "num_experts": 12, "num_experts_per_token": 3, "num_expert_group": 1}
    keys |= {"head_dim": 72, "rope_scaling": None, "num_nextn_predict_layers": 0, "use_grouped_topk": True}
    model = load(edited(tiny("kimi-linear").folder, tmp_path, publish, **dict.fromkeys(dropped, ABSENT) | keys))
    assert model.gguf_settings()["context_length"] == 400
    assert_same_logits(torch_logits(model), tiny("kimi-linear").logits)


def test_the_names_that_transformers_uses_in_memory(tiny, tmp_path):
    tiny("kimi-linear").reference.save_pretrained(tmp_path, save_original_format=False)
    model = load(tmp_path)
    assert "model.layers.0.self_attn.conv1d.weight" in model.checkpoint.tensors
    assert_same_logits(torch_logits(model), tiny("kimi-linear").logits)


@pytest.mark.parametrize(
    ("config", "fault"),
    [
        ({"mla_use_nope": False}, "mla_use_nope"),
        ({"moe_router_activation_func": "softmax"}, "moe_router_activation_func"),
        ({"mlp_layer_types": ["sparse", "dense", "sparse"]}, "mlp_layer_types"),
        ({"linear_attn_config": TABLE | {"kda_layers": [1]}, "layer_types": ABSENT}, "layer 3 must be"),
        ({"linear_attn_config": TABLE | {"head_dim": 10**9}}, "head_dim"),
        ({"linear_attn_config": TABLE | {"gate_lower_bound": -5.0}}, "gate_lower_bound"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tiny, tmp_path, config, fault):
    with pytest.raises(skerry.SkerryError, match=fault):
        load(edited(tiny("kimi-linear").folder, tmp_path, **config))


def test_mixes_differ_from_llama_quantize_only_by_its_own_rules(wide, llama_cpp, tmp_path):
    source = skerry.quantize(wide[0], tmp_path / "source.gguf", scheme="BF16", effort="fast", progress=False).path
    raised = ["token_embd.weight", "output.weight", "blk.1.ffn_gate_inp.weight", "blk.2.ffn_gate_inp.weight"]
    for scheme in SCHEMES:
        expected = llama_quantize_types(llama_cpp, source, scheme)
        if scheme.startswith(("Q2_K", "Q3_K", "Q4_K")):
            expected |= dict.fromkeys(raised, "Q6_K")
        elif scheme == "Q6_K":
            expected["token_embd.weight"] = "Q8_0"
        planned = {weight.gguf_name: format.name for weight, format in plan_formats(load(wide[0]), scheme).items()}
        assert planned == expected, scheme


@pytest.mark.parametrize("scheme", ["Q4_K_M", "Q6_K"])
def test_llama_cpp_runs_the_quantized_file(wide, llama_cpp, tmp_path, make_executor, scheme):
    path = skerry.quantize(wide[0], tmp_path / "model.gguf", scheme=scheme, effort="fast", progress=False).path
    ours = make_executor(load(path).decoder).run([PROMPT])
    assert np.std(llama_cpp_logits(llama_cpp, path, TOKENS) - ours) < 0.1  # each rounds its activations
    assert np.corrcoef(ours.ravel(), reference_logits(wide[1], TOKENS).ravel())[0, 1] > 0.9


def test_generates_what_transformers_does_from_the_folder_and_from_gguf(wide, tmp_path):
    folder, reference = wide
    prompt = tokens = [257, *b" sea"]
    for _ in range(6):
        tokens = [*tokens, int(reference_logits(reference, tokens)[-1].argmax())]
    path = skerry.quantize(folder, tmp_path / "model.gguf", scheme="F32", effort="fast", progress=False).path
    assert gguf.GGUFReader(path).fields["tokenizer.ggml.pre"].contents() == "kimi-k2"
    for source in (folder, path):
        with skerry.load(source) as model:
            assert list(model.generate("the sea", max_tokens=6, temperature=0).tokens) == tokens[len(prompt) :]
