"""KTransformers' rule files."""

import os
import sys
from pathlib import Path

import pytest
import torch
import yaml

import skerry
from skerry.formats import format_name
from skerry.planning import plan_formats
from skerry.rules import deciding_rule, read_rule_file
from skerry.rules.ktransformers.modules import ModuleTree
from tests.models.running import load
from tests.rules.support import PROMPT, distance, dumped, logits, read_rules
from tests.rules.test_loading import w8a8_reference

NPU_FILE = os.environ.get("KTRANSFORMERS_NPU_RULES")
LINEAR, EXPERTS, MODEL = "KTransformersLinear", "KTransformersExperts", "KQwen2MoeModel"


def rule(name=None, kind=None, operator=None, recursive=None, **kwargs):
    match = {key: value for key, value in (("name", name), ("class", kind)) if value}
    replace = {"class": f"ktransformers.operators.x.{operator}" if operator else "default", "kwargs": kwargs}
    return {"match": match, "replace": replace} | ({} if recursive is None else {"recursive": recursive})


def on(device):
    return {"generate_device": device, "prefill_device": device}


@pytest.fixture
def plan(tiny, rule_file):
    """Each weight's format, generating device, prompt device and threshold, by its name in its model."""

    def translate(*rules, variant="qwen2-moe"):
        model = load(tiny(variant).folder)
        translated = read_rules(rule_file(yaml.safe_dump(list(rules))), model)
        settings = ("generate_device", "prefill_device", "prefill_threshold")
        return {
            weight.name.removeprefix("model.").removeprefix("layers.").removesuffix(".weight"): (
                format_name(format),
                *(getattr(deciding_rule(translated, weight, setting), setting, None) for setting in settings),
            )
            for weight, format in plan_formats(model, None, translated).items()
        }

    return translate


@pytest.mark.parametrize("variant", ["qwen2-moe", "qwen3-next", "deepseek-v3", "glm4-moe", "llama-tied-all-cached"])
def test_class_tests_agree_with_transformers_modules(tiny, variant):
    """transformers has since fused its experts and given every router a class, so those are left out."""
    source = tiny(variant)
    tree = ModuleTree(load(source.folder))
    modules = {
        name: module
        for name, module in source.reference.named_modules()
        if not name.endswith(("act_fn", ".gate", ".experts"))
    }
    assert modules.keys() <= tree.modules.keys()
    for kind in {type(module) for module in modules.values()}:
        kinds = tree.kinds_of(f"{kind.__module__}.{kind.__name__}")
        expected = {name for name, module in modules.items() if isinstance(module, kind)}
        assert {name for name in modules if tree.modules[name].kind in kinds} == expected, kind
    assert tree.kinds_of("torch.nn.Linear") == tree.kinds_of(f"{torch.nn.Linear.__module__}.Linear") == {"linear"}
    assert not tree.kinds_of("ktransformers.models.modeling_mixtral.MixtralSparseMoeBlock")


def test_the_first_match_wins_and_a_module_gives_way_to_its_children(plan):
    found = plan(
        rule(r"layers\.0\.self_attn$", **on("cuda:1")),
        rule(r"layers\.1\.self_attn$", recursive=False, **on("cuda:2")),
        rule("q_proj", "torch.nn.Linear", LINEAR, **on("cuda:3")),
        rule("[qk]_proj", "torch.nn.Linear", LINEAR, generate_op="KLinearTorch", **on("cuda:4")),
    )
    assert [found[f"0.self_attn.{part}_proj"][:2] for part in "qkv"] == [
        ("W4A16_G64", "cuda:3"),
        ("F32", "cuda:4"),
        ("F32", "cuda:1"),
    ]
    assert found["0.self_attn.q_proj.bias"][:2] == ("F32", "cuda:3")
    assert found["1.self_attn.q_proj"][:2] == ("F32", "cuda:2")
    assert found["2.self_attn.v_proj"][:2] == ("F32", None)


def test_a_rule_for_linears_takes_the_experts_unless_their_own_operator_does(plan):
    linears = rule(r"^model\.layers", "torch.nn.Linear", LINEAR, generate_op="KLinearFP8", **on("cuda"))
    assert plan(linears)["0.mlp.experts.up_proj"][:2] == plan(linears)["0.mlp.gate"][:2] == ("FP8", "cuda")
    assert plan(linears, rule("experts$", operator=EXPERTS))["0.mlp.experts.up_proj"][:2] == ("F32", "cpu")
    assert plan(linears, variant="deepseek-v3")["1.mlp.gate"][:2] == ("F32", None)  # which is no Linear there


@pytest.mark.parametrize(
    ("kwargs", "format"),
    [
        ({"generate_op": "VLinearMarlin", "prefill_op": "KLinearTorch", "act_order": False}, "W4A16_G64"),
        ({"num_bits": 8, "group_size": -1}, "W8A16_CHANNEL"),
        ({"generate_op": "KLinearTorchW8A8A2"}, "W8A8"),
        ({"generate_op": "KLinearQ8"}, "Q8_0"),
        ({"generate_op": "KLinearIPEXLLM", "precision": "asym_int4"}, "Q4_1"),
        ({"generate_op": "KLinearCPUInfer", "out_device": "cuda"}, "F32"),
    ],
)
def test_kernels_imply_formats(plan, kwargs, format):
    assert plan(rule("^lm_head$", operator=LINEAR, **kwargs))["lm_head"][0] == format


def test_the_prompt_threshold(plan):
    def experts(*others, **kwargs):
        own = rule("experts$", operator=EXPERTS, prefill_device="cuda", backend="AMXInt8", **kwargs)
        return plan(own, *others)["0.mlp.experts.up_proj"]

    def threshold(value):
        return rule("^model$", operator=MODEL, per_layer_prefill_intput_threshold=value)

    assert experts() == ("F32", "cpu", "cuda", None)
    assert experts(threshold(500)) == ("F32", "cpu", "cuda", 500)
    assert experts(rule("^model$", operator=MODEL)) == ("F32", "cpu", "cuda", 30000)
    assert experts(threshold(0)) == experts(threshold(500), prefill_op="None") == ("F32", "cpu", "cpu", None)


def test_transfer_map_places_what_no_rule_does(plan):
    found = plan(
        rule("experts$", operator=EXPERTS), rule("^model$", operator=MODEL, transfer_map={1: "cuda:1", 2: "cuda:2"})
    )
    names = (
        "embed_tokens",
        "0.input_layernorm",
        "1.self_attn.o_proj",
        "1.mlp.experts.up_proj",
        "2.mlp.gate",
        "lm_head",
    )
    assert [found[name][1] for name in names] == [None, None, "cuda:1", "cpu", "cuda:2", "cuda:2"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (rule("x", operator="DynamicNTKScalingRotaryEmbedding"), "cannot honour the operator .*DynamicNTK"),
        (rule("x", operator="KTransformerLinear"), "Did you mean KTransformersLinear"),
        (
            {"match": {"name": "x"}, "replace": {"class": "this.KTransformersLinear"}},
            "operator this.KTransformersLinear",
        ),
        (rule("x", operator=LINEAR, generate_op="KLinearW2"), "operator KLinearW2"),
        (rule("x", operator=EXPERTS, prefill_op="KLinearTorch"), "operator KLinearTorch"),
        (rule("x", operator=LINEAR, num_bits=3), "num_bits of 3"),
        (rule("x", generate_devise="cpu"), "line 6: .*Did you mean generate_device"),
        (rule("x", operator=MODEL, transfer_map={"1-2": "cpu"}), "whole number of 0 or more, not '1-2'"),
        (rule("x", dump_enable=True), "needs a dump_dir"),
        (rule(), "needs a name, a class or both"),
        (rule("self_attn", operator=LINEAR), "in place of model.layers.0.self_attn,"),
        (rule(r"experts\.1\.", **on("cpu")), "experts share their settings"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(plan, given, message):
    with pytest.raises(skerry.SkerryError, match=message):
        plan(given)
    assert "this" not in sys.modules


def test_rules_that_match_no_module_are_reported(tiny, rule_file):
    rules = [rule("self_atn$"), rule(kind="this.DeepseekV3MoE"), rule("mlp$", colour="red"), rule(r"0\.mlp$")]
    remarks = read_rule_file(rule_file(yaml.safe_dump(rules))).fit(load(tiny("qwen2-moe").folder)).remarks
    expected = ("nearest name is model.layers.0.self_attn.", "is a this.DeepseekV3MoE", "no operator reads: colour")
    assert len(remarks) == 3 and all(text in remark.problem for text, remark in zip(expected, remarks, strict=True))
    assert "this" not in sys.modules


OWN_NPU_FILE = [
    rule("lm_head|self_attn", "torch.nn.Linear", LINEAR, generate_op="KLinearTorchW8A8A2", **on("npu")),
    rule("mlp$", operator="KQwen3MoeSparseMoeBlockW8A8", dump_enable=False, dump_dir="/mnt/x/kt_moe", **on("npu")),
    rule("self_attn$", absorb_for_prefill=False, dump_enable=False, dump_dir="/mnt/x/kt_attn", **on("npu:0")),
    rule(kind="m.Qwen3MoeRMSNorm", dump_enable=False, dump_dir="/mnt/x/kt_rms", **on("npu")),
]


@pytest.mark.parametrize("whose", ["own", "upstream"])
def test_an_npu_file_runs_on_the_cpu_with_its_dumps(tiny, rule_file, tmp_path, whose):
    if whose == "upstream" and not NPU_FILE:
        pytest.skip("set KTRANSFORMERS_NPU_RULES to KTransformers' own rule file for Qwen3-MoE on an NPU")
    source, text = (
        tiny("qwen3-moe"),
        yaml.safe_dump(OWN_NPU_FILE) if whose == "own" else Path(NPU_FILE).read_text("utf-8"),
    )
    text = text.replace("/mnt/", f"{tmp_path.as_posix()}/mnt/")
    model, path = load(source.folder), rule_file(text)
    rules = read_rules(path, model)
    rulings = ((weight, deciding_rule(rules, weight, "generate_device")) for weight in model.decoder.weights)
    devices = {weight.role: ruling.generate_device for weight, ruling in rulings if ruling}
    assert [devices[role] for role in ("attention", "router", "expert", "head")] == ["npu", "npu", "cpu", "npu"]
    actual = logits(source.folder, rules=path, map_device={"npu": "cpu"})
    rounded = w8a8_reference(source.folder, lambda name: "self_attn" in name or name == "lm_head")
    exact = source.logits[: len(PROMPT)]
    assert 0.5 < distance(actual, exact) / distance(rounded, exact) < 1.5 and not (tmp_path / "mnt").exists()
    switched_on = rule_file(
        text.replace("dump_enable: False", "dump_enable: True").replace("enable: false", "enable: true")
    )
    assert (logits(source.folder, rules=switched_on, map_device={"npu": "cpu"}) == actual).all()
    for ending, part in (("moe", "layers.2.mlp"), ("attn", "layers.0.self_attn"), ("rms", "norm")):
        (folder,) = tmp_path.glob(f"mnt/*/*kt_{ending}")
        assert dumped(folder)[f"model.{part}"]["output"].shape == (len(PROMPT), model.decoder.state_width)
