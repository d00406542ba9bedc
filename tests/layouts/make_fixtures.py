"""Writes tests/layouts/fixtures with the quantizers themselves. The tests need none of these tools.

    pip install torch==2.13.0 auto-round==0.16.1 llmcompressor==0.15.0
    python -m tests.layouts.make_fixtures [NAME ...]

Beside each checkpoint, expected.json holds a digest of every weight as the tool dequantizes it, and logits.npy holds
what transformers computes from those weights in float32. ct_w4a16_ordered is made only when it is named, and needs
compressed-tensors==0.12.2, since later versions no longer write g_idx.
"""

import hashlib
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.tiny import reference_logits

FIXTURES = Path(__file__).parent / "fixtures"
TOKENS = [(7 * i * i + 3) % 64 for i in range(20)]
_SHARED = {"vocab_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
_SHARED |= {"max_position_embeddings": 512, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
_EXPERTS = {"hidden_size": 64, "head_dim": 32, "num_experts_per_tok": 2}
MODELS = {
    "dense": ("llama", {"hidden_size": 64, "intermediate_size": 192, "attention_bias": True}),
    "wide": ("llama", {"hidden_size": 128, "intermediate_size": 576, "head_dim": 32}),
    "moe": ("qwen3_moe", _EXPERTS | {"num_experts": 3, "moe_intermediate_size": 64, "norm_topk_prob": True}),
    "fused": ("granitemoe", {"hidden_size": 64, "intermediate_size": 96, "num_local_experts": 3}),
    "gpt_oss": ("gpt_oss", _EXPERTS | {"num_local_experts": 3, "intermediate_size": 96, "sliding_window": 8}),
}


def random_model(kind, dtype):
    architecture, shapes = MODELS[kind]
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(architecture, **_SHARED, **shapes)
    )
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or "bias" in name:
            parameter.data.normal_(float("norm" in name), 0.3)
        else:  # uneven, so that a scale from the wrong row or group shows
            parameter.data.normal_(0, parameter.shape[-1] ** -0.5).mul_(torch.rand(*parameter.shape[:-1], 1) + 0.5)
    return model.to(dtype).eval()


def save_source(folder, kind, dtype):
    random_model(kind, dtype).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(64)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="1")
    tokenizer.save_pretrained(folder)
    return tokenizer


def read(folder):
    tensors = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    return json.loads((folder / "config.json").read_text()), tensors


def modules(tensors, suffix):
    """Takes the tensors of each quantized module, but for its bias, out of `tensors`."""
    for module in [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]:
        own = [name for name in tensors if name.rpartition(".")[0] == module and not name.endswith(".bias")]
        yield module, {name.rpartition(".")[2]: tensors.pop(name) for name in own}


def auto_round(work, kind, format, true_zeros=False, shuffle=False, keep=None, **options):
    from auto_round import AutoRound

    save_source(work / "source", kind, torch.float16)
    quantizer = AutoRound(str(work / "source"), iters=0, disable_opt_rtn=True, device_map="cpu", **options)
    quantizer.quantize_and_save(str(work / "out"), format=format)
    config, stored = read(next((work / "out").rglob("config.json")).parent)
    if shuffle:  # auto-round reads act-order but does not write it. Any order of the groups is a valid model.
        config["quantization_config"]["desc_act"] = True
        stored |= {name: t[torch.randperm(len(t))] for name, t in stored.items() if name.endswith("g_idx")}
    plain = dict(stored)
    for module, own in modules(plain, ".qweight"):
        plain[f"{module}.weight"] = _auto_round_weight(own, "awq" in format, true_zeros)
    return config, stored, plain, {}


def _auto_round_weight(own, awq, true_zeros):
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    groups, rows = own["scales"].shape
    bits = own["qzeros"].shape[1] * 32 // rows
    if awq:
        return dequantize_gemm(own["qweight"], own["qzeros"], own["scales"].float(), 4, len(own["qweight"]) // groups).T
    columns = len(own["qweight"]) * 32 // bits
    g_idx = own.get("g_idx", torch.arange(columns) // -(-columns // groups))
    slices = []
    for first in range(0, rows, 32):  # with g_idx, its layer takes no more outputs than inputs
        layer = (qlinear_torch if true_zeros else qlinear_torch_zp).QuantLinear(bits, -1, columns, 32, False)
        layer.qweight, layer.scales = (
            own["qweight"][:, first : first + 32],
            own["scales"][:, first : first + 32].float(),
        )
        layer.qzeros, layer.g_idx = own["qzeros"][:, first * bits // 32 :][:, :bits].contiguous(), g_idx
        slices.append(layer(torch.eye(columns)).T)
    return torch.cat(slices)


def llm_compressor(work, kind, scheme, dtype=torch.bfloat16, **changes):
    """`changes` are made to the preset's weights or input_activations."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    tokenizer = save_source(work / "source", kind, dtype)
    group = preset_name_to_scheme(scheme, ["Linear"])
    for field, values in changes.items():
        setattr(group, field, type(group.weights)(**values))
    recipe = QuantizationModifier(config_groups={"group_0": group}, ignore=["lm_head", "re:.*mlp.gate$"])
    samples = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in torch.randint(64, (8, 32))]
    static = group.input_activations is not None and not group.input_activations.dynamic
    data = {"dataset": torch.utils.data.DataLoader(samples)} if static else {}
    oneshot(model=str(work / "source"), processor=tokenizer, recipe=recipe, output_dir=str(work / "out"), **data)
    config, stored = read(work / "out")
    return config, stored, *_decompressed(config, stored, group)


def _decompressed(config, stored, group):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    def rounded(own, module, inputs):
        arguments, (x,) = group.input_activations, inputs
        batch = x.reshape(1, *x.shape[-2:])  # an expert's input has no batch axis, and tokens are told apart by axis
        if not x.numel():
            return x
        if arguments.dynamic:
            scale, zero = compute_dynamic_scales_and_zp(batch, arguments, module)
        else:
            scale, zero = own["input_scale"].float(), own.get("input_zero_point")
        return fake_quantize(batch, scale, zero, arguments).reshape(x.shape)

    compressor = BaseCompressor.get_value_from_registry(config["quantization_config"]["format"])
    plain, hooks = dict(stored), {}
    for module, own in modules(plain, ".weight_scale"):
        if own["weight_scale"].is_floating_point():
            own["weight_scale"] = own["weight_scale"].float()
        plain[f"{module}.weight"] = compressor.decompress(own, group)["weight"]
        if group.input_activations is not None and group.input_activations.type == "int":
            hooks[module] = partial(rounded, own)
    return plain, hooks


def compressed_tensors_ordered(work):
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    random_model("dense", torch.float16).save_pretrained(work)
    config, stored = read(work)
    plain, compressor = dict(stored), PackedQuantizationCompressor()
    arguments = QuantizationArgs(num_bits=4, group_size=32, actorder="group")
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        weight = stored.pop(name)
        g_idx = (torch.randperm(weight.shape[1]) // 32).int()
        groups = weight[:, g_idx.argsort()].unflatten(1, (-1, 32))
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), arguments)
        own = compressor.compress_weight(weight, scale, arguments, zero_point=zero, g_idx=g_idx)
        own |= {"weight_scale": scale, "weight_g_idx": g_idx}
        stored |= {name.removesuffix("weight") + key: tensor for key, tensor in own.items()}
        plain[name] = compressor.decompress_weight(own | {"weight_scale": scale.float()}, arguments)
    config["quantization_config"] = QuantizationConfig(
        config_groups={"group_0": QuantizationScheme(targets=["Linear"], weights=arguments)},
        format="pack-quantized",
        quantization_status="compressed",
        ignore=["lm_head"],
    ).model_dump(mode="json")
    return config, stored, plain, {}


def transformers_fp8(work, kind, block):
    """transformers converts only whole blocks, so a partial one is padded with zeros and cut again."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    random_model(kind, torch.bfloat16).save_pretrained(work)
    config, stored = read(work)
    settings = transformers.FineGrainedFP8Config(weight_block_size=block)
    config["quantization_config"], plain = settings.to_dict(), dict(stored)
    owner = SimpleNamespace(quantization_config=settings)
    for name in [name for name in stored if name.endswith(("_proj.weight", "_proj", "_linear.weight"))]:
        rows, columns = stored[name].shape[-2:]
        padded = torch.nn.functional.pad(stored[name], (0, -columns % block[1], 0, -rows % block[0]))
        written = Fp8Quantize(owner).convert({name: padded})
        plain[name] = Fp8Dequantize(owner)._dequantize_one(*written.values(), torch.float32)[..., :rows, :columns]
        stored |= written | {name: written[name][..., :rows, :columns]}
    return config, stored, plain, {}


def transformers_mxfp4(work):
    """transformers needs a GPU to write MXFP4. Any bytes are valid, so these are random, and it only reads them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    random_model("gpt_oss", torch.bfloat16).save_pretrained(work)
    config, stored = read(work)
    config["quantization_config"], plain = transformers.Mxfp4Config().to_dict(), dict(stored)
    for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = stored.pop(name).shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return config, stored, plain, {}


def _recipe(tool, kind, *arguments, **options):
    return lambda work: tool(work, kind, *arguments, **options)


_MIXED = {"q_proj": {"bits": 8}, "k_proj": {"bits": 2}, "up_proj": {"bits": 3}, "down_proj": {"group_size": 64}}
_MIXED |= {"v_proj": {"bits": 16}}
_MIXED_EXPERTS = {"experts.1.gate_proj": {"bits": 8}, "experts.1.up_proj": {"bits": 8}, "2.down_proj": {"bits": 2}}
_INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
_STATIC = {"num_bits": 8, "strategy": "tensor", "dynamic": False}
RECIPES = {
    "gptq_mixed": _recipe(auto_round, "dense", "auto_gptq", group_size=32, layer_config=_MIXED, quant_lm_head=True),
    "gptq_ordered": _recipe(auto_round, "dense", "auto_gptq", group_size=32, shuffle=True),
    "gptq_moe": _recipe(auto_round, "moe", "auto_gptq", group_size=32),
    "gptq_moe_ordered": _recipe(auto_round, "moe", "auto_gptq", group_size=32, shuffle=True),
    "gptq_partial_group": _recipe(auto_round, "dense", "auto_gptq", group_size=128),
    "awq": _recipe(auto_round, "dense", "auto_awq", group_size=32, sym=False),
    "auto_round_mixed": _recipe(auto_round, "dense", "auto_round", True, group_size=32, sym=False, layer_config=_MIXED),
    "auto_round_mixed_experts": _recipe(auto_round, "moe", "auto_round", group_size=32, layer_config=_MIXED_EXPERTS),
    "auto_round_gptq": _recipe(auto_round, "dense", "auto_round:auto_gptq", bits=3, group_size=-1),
    "auto_round_awq": _recipe(auto_round, "moe", "auto_round:auto_awq", group_size=64, sym=False),
    "auto_round_gptqmodel": _recipe(
        auto_round, "dense", "auto_round:gptqmodel", True, bits=2, group_size=16, sym=False
    ),
    "ct_w4a16_moe": _recipe(llm_compressor, "moe", "W4A16", weights=_INT4),
    "ct_w4a16_asymmetric": _recipe(llm_compressor, "dense", "W4A16", weights=_INT4 | {"symmetric": False}),
    "ct_w4a16_ordered": compressed_tensors_ordered,
    "ct_w8a16": _recipe(llm_compressor, "dense", "W8A16", weights={"num_bits": 8, "strategy": "channel"}),
    "ct_w8a8_dynamic": _recipe(llm_compressor, "dense", "W8A8"),
    "ct_w8a8_static": _recipe(llm_compressor, "dense", "W8A8", input_activations=_STATIC),
    "ct_w8a8_moe": _recipe(llm_compressor, "moe", "W8A8"),
    "ct_w8a8_static_moe": _recipe(llm_compressor, "moe", "W8A8", input_activations=_STATIC),
    "ct_fp8_channel": _recipe(llm_compressor, "dense", "FP8_DYNAMIC"),
    "ct_fp8_tensor": _recipe(llm_compressor, "dense", "FP8"),
    "ct_fp8_block": _recipe(llm_compressor, "dense", "FP8_BLOCK"),
    "ct_mxfp4": _recipe(llm_compressor, "dense", "MXFP4A16"),
    "fp8_block": _recipe(transformers_fp8, "wide", (128, 128)),
    "fp8_fused": _recipe(transformers_fp8, "fused", (64, 32)),
    "mxfp4": transformers_mxfp4,
}


def digest(values):
    return hashlib.sha256((np.ascontiguousarray(values, np.float32) + np.float32(0)).tobytes()).hexdigest()[:16]


def save(folder, config, tensors):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")
    save_file({name: t.contiguous().clone() for name, t in tensors.items()}, folder / "model.safetensors")


def logits_of(folder, hooks):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    if any(".experts." in module for module in hooks):
        from llmcompressor.modeling.moe.linearize import linearize_moe

        linearize_moe(model)
    for module, hook in hooks.items():
        model.get_submodule(module).register_forward_pre_hook(hook)
    if hooks:  # rounding to int8 magnifies any difference, so the cache's float16 must be there too
        return reference_logits(model, TOKENS)
    return model(torch.tensor([TOKENS])).logits[0].numpy()


@torch.no_grad()
def write_fixture(name, work):
    config, stored, plain, hooks = RECIPES[name](work / "tool")
    shutil.rmtree(FIXTURES / name, ignore_errors=True)
    save(FIXTURES / name, config, stored)
    save(work / "plain", {key: value for key, value in config.items() if key != "quantization_config"}, plain)
    np.save(FIXTURES / name / "logits.npy", logits_of(work / "plain", hooks))
    digests = {name: digest(tensor.float().numpy()) for name, tensor in sorted(plain.items())}
    (FIXTURES / name / "expected.json").write_text(json.dumps({"tokens": TOKENS, "digests": digests}) + "\n")


if __name__ == "__main__":
    for chosen in sys.argv[1:] or [name for name in RECIPES if name != "ct_w4a16_ordered"]:
        with tempfile.TemporaryDirectory() as scratch:
            write_fixture(chosen, Path(scratch))
