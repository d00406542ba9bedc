"""GGUF files from llama.cpp's converter, from the gguf package, and from a model's own description of itself."""

import gguf
import numpy as np
import pytest
import torch

from tests.llama_cpp import convert, llama_cpp_logits
from tests.models.editing import edited, export, exported_tensors, write_plain_gguf
from tests.models.running import PROMPT, TOKENS, assert_same_logits, load, torch_logits
from tests.models.variants import CONVERTIBLE, IN_LLAMA_CPP, VARIANTS
from tests.models.variants.llama import VARIANTS as LLAMAS
from tests.quantizing import quantize_fast

FUSED = dict.fromkeys(("llama-biases", "kimi-linear-all-sparse", "qwen3-next"), "--fuse-qkv")
FUSED["qwen3.5"] = "--fuse-gate-up-exps"


@pytest.fixture(scope="module")
def converted(llama_cpp, tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("converted")
    jobs = {variant: tiny(variant).folder for variant in CONVERTIBLE}
    jobs |= {(variant, flag): f"{tiny(variant).folder}\n{flag}" for variant, flag in FUSED.items()}
    convert(llama_cpp, jobs.values(), out)
    return {job: out / f"{index}.gguf" for index, job in enumerate(jobs)}


@pytest.mark.parametrize("variant", CONVERTIBLE)
def test_runs_what_llama_cpp_converted(tiny, converted, make_executor, variant):
    assert_same_logits(make_executor(load(converted[variant]).decoder).run([PROMPT]), tiny(variant).logits)


@pytest.mark.parametrize(
    ("variant", "tensor"),
    [
        ("llama-biases", "blk.0.attn_qkv.bias"),
        ("kimi-linear-all-sparse", "blk.0.attn_qkv.weight"),
        ("qwen3-next", "blk.1.attn_qkv.weight"),
        ("qwen3.5", "blk.1.ffn_gate_up_exps.weight"),
    ],
)
def test_runs_what_llama_cpp_fused(tiny, converted, make_executor, variant, tensor):
    model = load(converted[variant, FUSED[variant]])
    assert tensor in model.checkpoint.tensors
    assert_same_logits(make_executor(model.decoder).run([PROMPT]), tiny(variant).logits)


@pytest.mark.parametrize("variant", [name for name in CONVERTIBLE if name in LLAMAS and name != "llama-yarn-tuned"])
def test_exports_what_llama_cpp_converts(tiny, converted, variant):
    model, theirs = load(tiny(variant).folder), gguf.GGUFReader(converted[variant])
    tensors, metadata = exported_tensors(model), model.gguf_metadata()
    assert set(tensors) == {tensor.name for tensor in theirs.tensors}
    for tensor in theirs.tensors:
        np.testing.assert_allclose(tensors[tensor.name], tensor.data, rtol=1e-6)
    for key, field in theirs.fields.items():
        if key.startswith(f"{model.architecture}."):
            assert (metadata[key].value, metadata[key].type) == (pytest.approx(field.contents()), field.types[0])


@pytest.mark.parametrize("variant", IN_LLAMA_CPP)
def test_llama_cpp_runs_what_skerry_wrote(tiny, llama_cpp, tmp_path, variant):
    """Neither side rounds its cache here."""
    path = quantize_fast(load(tiny(variant).folder), tmp_path / "model.gguf", "F32").path
    with torch.no_grad():
        expected = tiny(variant).reference(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()
    assert_same_logits(llama_cpp_logits(llama_cpp, path, TOKENS), expected)


@pytest.mark.parametrize("variant", VARIANTS)
def test_knows_which_models_llama_cpp_computes(tiny, variant):
    agrees = variant in IN_LLAMA_CPP and variant != "qwen4-exp-wide-budget"  # its context is longer than the prompt
    assert (not load(tiny(variant).folder).unlike_llama_cpp) == agrees


@pytest.mark.parametrize(
    ("variant", "changes", "settings"),
    [
        ("olmoe", {"norm_topk_prob": True}, "norm_topk_prob = true"),
        ("mixtral", {"sliding_window": 41}, "sliding_window = 41"),
        ("qwen3-next", {"norm_topk_prob": False}, "norm_topk_prob = false"),
        ("gpt-oss", {"swiglu_limit": 5.5}, "swiglu_limit = 5.5, truncate = false"),
        ("deepseek-v3", {"rms_norm_eps": 1e-3}, "rms_norm_eps = 0.001"),
        ("qwen4-exp-blocks-of-one", {"output_gate_type": "silu"}, 'output_gate_type = "silu"'),
    ],
)
def test_quantize_says_what_llama_cpp_will_not_follow(tiny, tmp_path, caplog, variant, changes, settings):
    source = edited(tiny(variant).folder, tmp_path, **changes)
    for name in ("from-folder.gguf", "from-gguf.gguf"):
        caplog.clear()
        source = quantize_fast(load(source), tmp_path / name, "F32").path
        (line,) = caplog.messages
        assert f"llama.cpp does not follow this model's {settings}, so" in line


@pytest.mark.parametrize(
    ("variant", "refused"),
    [
        ("qwen4-moe-two-tables", {"ple_layer_ids = [1, 3]", "ple_embed_dim = 90"}),
        ("qwen2-moe-windows-dense-layers", {"dense layers"}),
        ("kimi-linear-unusual", {"linear_num_heads = 6"}),
    ],
)
def test_knows_what_llama_cpp_refuses(tiny, tmp_path, variant, refused):
    model = load(tiny(variant).folder)
    assert refused <= set(model.unlike_llama_cpp)
    assert refused <= set(load(export(model, tmp_path / "model.gguf")).unlike_llama_cpp)


@pytest.mark.parametrize("variant", VARIANTS)
def test_export_keeps_the_model_and_its_names(tiny, tmp_path, variant):
    original = load(tiny(variant).folder)
    once = load(export(original, tmp_path / "once.gguf"))
    twice = load(export(once, tmp_path / "twice.gguf"))
    for model in (once, twice):
        assert [weight.name for weight in model.decoder.weights] == [weight.name for weight in original.decoder.weights]
        assert_same_logits(torch_logits(model), tiny(variant).logits)


@pytest.mark.parametrize("variant", ["llama-biases", "llama-linear", "granite"])
def test_runs_a_sparse_header_with_names_from_the_gguf_package(tiny, tmp_path, make_executor, variant):
    """Nothing here comes from Skerry. As in older files, the header has no vocabulary size and no head size."""
    reference = tiny(variant).reference
    config, keys = reference.config, gguf.Keys
    header = {
        keys.General.ARCHITECTURE: config.model_type,
        keys.LLM.BLOCK_COUNT: 3,
        keys.LLM.CONTEXT_LENGTH: 512,
        keys.LLM.EMBEDDING_LENGTH: 192,
        keys.LLM.FEED_FORWARD_LENGTH: 160,
        keys.Attention.HEAD_COUNT: 4,
        keys.Attention.HEAD_COUNT_KV: 2,
        keys.Attention.LAYERNORM_RMS_EPS: config.rms_norm_eps,
        keys.Rope.FREQ_BASE: config.rope_parameters["rope_theta"],
        keys.Rope.SCALING_FACTOR: config.rope_parameters.get("factor", 0.0),
        keys.LLM.EXPERT_COUNT: getattr(config, "num_local_experts", 0),
    }
    if variant == "granite":
        header |= {
            keys.LLM.EXPERT_USED_COUNT: config.num_experts_per_tok,
            keys.LLM.EMBEDDING_SCALE: config.embedding_multiplier,
            keys.LLM.RESIDUAL_SCALE: config.residual_multiplier,
            keys.LLM.LOGIT_SCALE: config.logits_scaling,
            keys.Attention.SCALE: config.attention_multiplier,
        }
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 3)
    tensors = {}
    for name, parameter in reference.named_parameters():
        values = parameter.detach().numpy()
        if "q_proj" in name or "k_proj" in name:
            values = values.reshape(-1, 2, 24, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        if "block_sparse_moe" not in name:
            tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = values
            continue
        stored = {"weight": ["gate_inp"], "gate_up_proj": ["gate_exps", "up_exps"], "down_proj": ["down_exps"]}
        parts = stored[name.split(".")[-1]]
        for part, rows in zip(parts, np.split(values, len(parts), 1), strict=True):
            tensors[f"blk.{name.split('.')[2]}.ffn_{part}.weight"] = rows
    metadata = {
        key.format(arch=config.model_type): gguf.GGUFValue(value, gguf.GGUFValueType.get_type(value))
        for key, value in header.items()
    }
    decoder = load(write_plain_gguf(tmp_path / "model.gguf", metadata, tensors)).decoder
    assert_same_logits(make_executor(decoder).run([PROMPT]), tiny(variant).logits)
