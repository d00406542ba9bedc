"""GPTQ, AWQ and compressed-tensors folders, against Skerry's readers and transformers."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from transformers import conversion_mapping

from skerry.errors import SkerryError
from skerry.formats import GroupedScheme, format_name
from skerry.quantization.exports import Recipe, checked_request, open_output
from skerry.quantization.rounding.plain import encoded, grouped_format
from tests.models.running import assert_same_logits, load, relative_errors
from tests.quantization.exporting import ARCHITECTURES, PROMPT, assert_holds, export, logits, output_for, rule
from tests.tiny import reference_logits

FORMATS = ("gptq", "awq", "compressed-tensors")
FEEDFORWARD = ("gate_proj.weight", "up_proj.weight", "down_proj.weight")


def config_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def tensors_of(folder):
    return {name: t for path in folder.glob("*.safetensors") for name, t in safetensors.torch.load_file(path).items()}


def assert_transformers_agrees(folder):
    reference, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    actual, expected = logits(load(folder).decoder), reference_logits(reference.eval(), PROMPT)
    if config_of(folder)["format"] == "pack-quantized":
        assert_same_logits(actual, expected)
    else:  # an input that lies between two int8 steps may go either way, and later layers carry that on
        assert np.median(relative_errors(actual, expected)) < 0.03


@pytest.mark.parametrize(("index", "variant"), list(enumerate(ARCHITECTURES)))
def test_every_architecture_comes_back(tiny, tmp_path, index, variant):
    """The formats share the architectures between them. Only W8A8 takes the odd shapes of latent attention's."""
    scheme, format = ("W8A8", None) if "deepseek" in variant or "kimi" in variant else ("W4A16", FORMATS[index % 3])
    model, weights = export(tiny(variant).folder, tmp_path, scheme, format)
    assert_holds(tmp_path, model, weights)
    assert all(new.format.name.startswith(scheme) for old, new in weights.items() if old.name.endswith(FEEDFORWARD))


@pytest.mark.parametrize("variant", ["deepseek-v3", "qwen3-next", "qwen4-exp"])
def test_transformers_loads_each_kind_of_layer(tiny, tmp_path, variant):
    export(tiny(variant).folder, tmp_path, "W4A16")
    assert_transformers_agrees(tmp_path)


@pytest.mark.parametrize("scheme", ["W2A16", "W3A16_ASYM", "W8A16_CHANNEL", "W8A8"])
def test_transformers_loads_each_scheme(tiny, tmp_path, scheme):
    rules = [
        rule("W4A16_G32_ASYM", name="*.1.mlp.down*"),
        rule("BF16", name="*.0.*o_proj*"),
        rule("W8A16", role="head"),
    ]
    model, weights = export(tiny("llama-biases").folder, tmp_path, scheme, rules=rules if "A16" in scheme else ())
    assert_holds(tmp_path, model, weights)
    assert_transformers_agrees(tmp_path)


def test_transformers_loads_a_w8a8_mixture_whose_experts_are_weight_only(tiny, tmp_path, caplog):
    output_for(tiny("qwen2-moe").folder, tmp_path, "W8A8").plan()
    assert "will not load experts that are W8A8" in caplog.text
    export(tiny("qwen2-moe").folder, tmp_path, "W8A8", rules=[rule("W8A16", role="expert")])
    assert_transformers_agrees(tmp_path)


def test_transformers_loads_granite_with_the_mapping_in_the_docs(tiny, tmp_path, monkeypatch, caplog, request):
    export(tiny("granite").folder, tmp_path, "W4A16")
    assert "leaves them random" in caplog.text
    conversion_mapping.get_checkpoint_conversion_mapping("granitemoe")
    known = dict(conversion_mapping._checkpoint_conversion_mapping_cache)
    monkeypatch.setattr(conversion_mapping, "_checkpoint_conversion_mapping_cache", known)
    page = (Path(__file__).parents[2] / "docs/exports.md").read_text()
    request.addfinalizer(lambda: conversion_mapping.USER_REGISTERED_MAPPINGS.discard("granitemoe"))
    exec(re.search(r"```python\n(from transformers.*?)```", page, re.DOTALL)[1], {})
    assert_transformers_agrees(tmp_path)


def test_static_scales_are_the_ones_that_ran(dense, tmp_path):
    output = output_for(dense, tmp_path, "W8A8_STATIC")
    plan = {weight: format for weight, format in output.plan().items() if isinstance(format, GroupedScheme)}
    weights = {w: encoded(w, grouped_format(format, w.shape[-1], 0.0371)) for w, format in plan.items()}
    output.write(weights, Recipe("W8A8_STATIC"), 1, lambda amount: None)
    scale = tensors_of(tmp_path)["model.layers.0.mlp.up_proj.input_scale"]
    assert (scale.dtype, scale.item()) == (torch.bfloat16, torch.tensor(0.0371).bfloat16().item())
    assert {weight.format.input_rounding.static() for weight in weights.values()} == {(scale.item(), 0)}
    assert_transformers_agrees(tmp_path)


def test_experts_take_dynamic_scales_where_the_rest_are_static(mixture, tmp_path):
    plan = output_for(mixture, tmp_path, "W8A8_STATIC").plan()
    kinds = {(w.role, format.activations) for w, format in plan.items() if isinstance(format, GroupedScheme)}
    assert kinds == {("attention", "static"), ("expert", "dynamic")}


@pytest.mark.parametrize(
    ("fixture", "format"),
    [("auto_round_gptq", "gptq"), ("awq", "awq"), ("ct_w4a16_asymmetric", "compressed-tensors")],
)
def test_another_tools_matrices_are_written_as_that_tool_wrote_them(tmp_path, fixture, format):
    source = Path(__file__).parents[1] / "layouts/fixtures" / fixture
    model, theirs = load(source), tensors_of(source)
    given = {w: replace(w) for w in model.decoder.weights if w.role in ("attention", "mlp") and len(w.shape) == 2}
    kind = next(iter(given)).format
    scheme = format_name(GroupedScheme(kind.element, kind.group if kind.groups > 1 else None))
    output = open_output(model, checked_request(tmp_path, scheme, format))
    output.write(given, Recipe(scheme), 1, lambda amount: None)
    ours = tensors_of(tmp_path)
    assert theirs.keys() <= ours.keys()
    for name, tensor in theirs.items():
        assert torch.equal(ours[name], tensor), name


@pytest.mark.parametrize("scheme", ["W2A16", "W3A16_ASYM", "W8A16_CHANNEL", "W4A16_G128"])
def test_gptq_schemes_and_rules(tiny, tmp_path, scheme):
    rules = [rule("W8A16_G32", name="*.[qkv]_proj.*", layers=[1]), rule("F16", name="*down_proj*", layers=[0])]
    assert_holds(tmp_path, *export(tiny("llama").folder, tmp_path, scheme, "gptq", rules))
    config = config_of(tmp_path)
    assert config == json.loads((tmp_path / "quantize_config.json").read_text())
    assert config["checkpoint_format"] == ("gptq_v2" if "ASYM" in scheme else "gptq")

    def override(module):
        return next((each for key, each in config["dynamic"].items() if re.match(key[2:], module)), None)

    for module in ("model.layers.1.self_attn.k_proj", "language_model.model.layers.1.self_attn.qkv_proj"):
        assert override(module) == {"bits": 8, "group_size": 32, "sym": True}
    assert override("model.layers.0.mlp.down_proj") == {}
    assert override("model.layers.11.self_attn.k_proj") is override("model.layers.1.mlp.down_proj") is None
    packed = {name.removesuffix(".qweight") for name in tensors_of(tmp_path) if name.endswith(".qweight")}
    assert set(config["modules_in_block_to_quantize"][0]) == packed


def test_gpt_oss_is_cut_as_each_formats_tools_cut_it(tiny, tmp_path):
    source, name = tiny("gpt-oss").folder, "model.layers.0.mlp.experts"
    biases = tensors_of(source)[f"{name}.gate_up_proj_bias"][2]
    for format, expected in (("gptq", biases[:160]), ("compressed-tensors", biases[::2])):
        assert_holds(tmp_path / format, *export(source, tmp_path / format, None, format))
        assert torch.equal(tensors_of(tmp_path / format)[f"{name}.2.gate_proj.bias"], expected)


def test_experts_that_were_fused_get_their_published_names(tiny, tmp_path):
    tiny("mixtral").reference.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert_holds(tmp_path / "out", *export(tmp_path / "fused", tmp_path / "out", "W4A16"))
    assert "model.layers.0.block_sparse_moe.experts.6.w3.weight_packed" in tensors_of(tmp_path / "out")
    assert_transformers_agrees(tmp_path / "out")


@pytest.mark.parametrize("fixture", ["fp8_fused", "mxfp4", "gptq_mixed"])
def test_a_quantized_source_leaves_nothing_of_its_method(tmp_path, fixture):
    source = Path(__file__).parents[1] / "layouts/fixtures" / fixture
    assert_holds(tmp_path, *export(source, tmp_path, "W8A16", rules=[rule("BF16", role="attention")]))
    assert {name.rpartition(".")[2] for name in tensors_of(tmp_path)} <= {
        *("weight", "bias", "sinks", "weight_packed", "weight_scale", "weight_shape")
    }


def test_a_multimodal_folder_keeps_its_other_tensors_and_files(tiny, tmp_path):
    source, out = shutil.copytree(tiny("qwen3.5").folder, tmp_path / "source"), tmp_path / "sortie é"
    torch.manual_seed(0)
    others = {
        "model.visual.blocks.0.attn.qkv.weight": torch.randn(96, 32).half(),
        "mtp.layers.0.mlp.experts.0.up_proj.weight": torch.randn(32, 32),
        "mtp.steps": torch.arange(3, dtype=torch.uint8),
    }
    wrapped = {name.replace("model.", "model.language_model."): tensor for name, tensor in tensors_of(source).items()}
    wrapped = {name.replace("language_model.language_model", "language_model"): t for name, t in wrapped.items()}
    safetensors.torch.save_file(wrapped | others, source / "model.safetensors")
    kept = ("LICENSE.txt", "chat_template.jinja", "preprocessor_config.json", "additional_chat_templates/a.jinja")
    (source / "additional_chat_templates").mkdir()
    for name in (*kept, "notes.txt", "train.py", "README.md"):
        (source / name).write_text(name)
    assert_holds(out, *export(source, out, "W4A16", split_size="300KB"))
    files = {path.relative_to(out).as_posix(): path.stat().st_size for path in out.rglob("*.*")}
    shards = {name for name in files if name.endswith(".safetensors")}
    assert files.keys() - shards == {*kept, "config.json", "generation_config.json", "model.safetensors.index.json"}
    assert len(shards) > 3 and max(files[name] for name in shards) <= 300_000
    written, ignored = tensors_of(out), config_of(out)["ignore"]
    assert all(torch.equal(written[name], tensor) for name, tensor in others.items())
    assert "model.language_model.layers.0.mlp.experts.3.up_proj.weight_packed" in written
    assert {"model.visual.blocks.0.attn.qkv", r"re:mtp\.layers\.0\.mlp\.experts\..*"} <= set(ignored)
    assert {"model.layers.0.linear_attn.in_proj_a", "model.language_model.layers.0.linear_attn.in_proj_a"} <= set(
        ignored
    )


@pytest.mark.parametrize("format", FORMATS)
def test_the_usual_group_shrinks_to_divide_the_rows(dense, tmp_path, caplog, format):
    plan = output_for(dense, tmp_path, None, format).plan()
    assert {each.group for each in plan.values() if isinstance(each, GroupedScheme)} == {32}
    assert caplog.text.count("so the model takes W4A16_G32") == 1


@pytest.mark.parametrize(
    ("scheme", "format", "rules", "cause"),
    [
        ("W4A16_G128", "awq", [], "128 does not divide the 160 columns.*group size of 32"),
        ("W4A16_G64", None, [], "64 does not divide the 160 columns"),
        ("W4A16", "awq", [rule("W4A16_G64", role="attention")], "one group size"),
        ("W4A16", "awq", [rule("W8A16", role="attention")], "awq cannot hold W8A16"),
        ("W4A16", "gptq", [rule("Q4_K", role="attention")], "gptq cannot hold Q4_K"),
        ("W4A16", "gptq", [rule("W8A16", role="head")], "lm_head.weight unquantized"),
        ("W4A16", None, [rule("W8A16_G32", name="*k_proj*")], "fuse .*q_proj.* with .*k_proj"),
        ("W4A16", None, [rule("BF16")], "none of this model's matrices"),
    ],
)
def test_what_a_format_cannot_say_is_refused_by_the_plan(dense, tmp_path, scheme, format, rules, cause):
    with pytest.raises(SkerryError, match=cause):
        output_for(dense, tmp_path / "out", scheme, format).plan(rules)


@pytest.mark.parametrize("format", ["gguf", "gptq", "compressed-tensors"])
def test_any_mix_of_candidates_has_the_promised_size(tiny, tmp_path, format):
    output, generator = output_for(tiny("qwen3-next").folder, tmp_path / "out", None, format), np.random.default_rng(0)
    usual = output.plan()
    plan = dict(usual)
    for weight in usual:
        if choices := [each for each in output.candidates(weight) if not format_name(each).startswith("IQ")]:
            plan |= dict.fromkeys(output.together(weight), choices[generator.integers(len(choices))])
    assert len(set(plan.values())) > 3
    assert not any(output.candidates(weight) for weight in plan if weight.role in ("norm", "router"))
    weights = {weight: output.encoded(weight, each) for weight, each in plan.items()}
    written = output.write(weights, Recipe(None), 1, lambda amount: None)
    assert_holds(written.path, output.model, weights)
    files = list(written.path.iterdir()) if written.path.is_dir() else [written.path]
    assert output.size(plan, Recipe(None)) == sum(path.stat().st_size for path in files)
    data = sum(tensor.nbytes for tensor in load(written.path).checkpoint.tensors.values())
    assert sum(output.weight_size(*item) for item in plan.items()) == pytest.approx(data, rel=3e-3)
