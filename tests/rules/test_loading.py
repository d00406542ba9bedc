"""Formats by rules and schemes at load."""

import json
import logging

import gguf
import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import skerry
from skerry.api.inspection import inspect
from skerry.cli.commands import app
from skerry.formats import format_name
from skerry.planning import plan_formats
from tests.layouts.make_fixtures import FIXTURES
from tests.models.running import TOKENS, load
from tests.rules.support import PROMPT, distance, logits, read_rules
from tests.tiny import load_reference, reference_logits


def w8a8_reference(folder, is_rounded):
    """transformers, with W8A8 as compressed-tensors defines it."""

    def rounded(x):
        scale = x.abs().amax(-1, keepdim=True) / 127.5
        return (x / scale).round().clamp(-128, 127) * scale

    reference = load_reference(folder)
    for name, module in reference.named_modules():
        if isinstance(module, torch.nn.Linear) and is_rounded(name):
            module.weight.data = rounded(module.weight.data)
            module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
    return reference_logits(reference, PROMPT)


def planned(model, path, scheme=None):
    plan = plan_formats(model, scheme, read_rules(path, model))
    return {(weight.role, len(weight.shape) > 1, format_name(format)) for weight, format in plan.items()}


def test_a_broad_rule_passes_over_what_it_does_not_suit(tiny, rule_file):
    model = load(tiny("qwen2-moe").folder)
    kept = {("norm", False, "F32"), ("attention", False, "F32"), ("router", True, "F32")}
    products = ("attention", "expert", "shared_expert", "head")
    for format, embedding in (("Q4_0", "Q4_0"), ("F16", "F16"), ("W8A8", "F32")):
        found = planned(model, rule_file(f"- {{match: {{}}, format: {format}}}"))
        assert found - {("router", False, "F32")} == kept | {
            ("embedding", True, embedding),
            *((role, True, format) for role in products),
        }
    after = rule_file("- {match: {}, format: Q4_0}\n- {match: {name: '*mlp.gate'}, format: Q8_0}")
    assert ("router", True, "Q8_0") in planned(model, after, "Q4_0")


def test_a_format_that_cannot_be_written_keeps_what_is_stored_so(rule_file):
    found = planned(load(FIXTURES / "mxfp4"), rule_file("- {match: {}, format: MXFP4}\n- {match: {}, format: Q8_0}"))
    assert {role for role, _, format in found if format == "MXFP4"} == {"expert"} and ("head", True, "Q8_0") in found


def test_formats_that_gguf_holds_are_cached_by_their_plan(tiny, rule_file, own_cache):
    source, text = tiny("granite"), "- {match: {role: expert, layers: %d}, format: Q8_0}"

    def entries():
        return {path: path.stat().st_mtime_ns for path in own_cache.glob("models/*/*.gguf")}

    first = logits(source.folder, rules=rule_file(text % 1), backend="torch")
    (entry,) = made = entries()
    rounded = {tensor.name for tensor in gguf.GGUFReader(entry).tensors if tensor.tensor_type.name != "F32"}
    assert rounded == {f"blk.1.ffn_{part}_exps.weight" for part in ("gate", "up", "down")}
    assert 1e-4 < distance(first, source.logits[: len(PROMPT)]) < 0.02
    same_plan = rule_file("- {match: {gguf_name: 'blk.1.*_exps.*'}, format: q8_0, device: cpu}", "other.yaml")
    assert np.array_equal(logits(source.folder, rules=same_plan, backend="torch"), first) and entries() == made
    assert not np.array_equal(logits(source.folder, rules=rule_file(text % 2), backend="torch"), first)
    assert len(entries()) == 2


def test_w8a8_without_static_scales_rounds_each_token(tiny, rule_file, own_cache):
    source, path = tiny("qwen3-moe"), rule_file("- {match: {role: head}, format: W8A8_STATIC}")
    reference = load_reference(source.folder)
    reference.lm_head = torch.nn.Identity()
    hidden = reference_logits(reference, PROMPT)
    scales = np.abs(hidden).max(1, keepdims=True) / 127.5
    inputs = np.round(hidden / scales).clip(-128, 127) * scales
    actual = logits(source.folder, rules=path)

    def misfit(x):
        return distance(actual, x @ source.reference.lm_head.weight.detach().numpy().T)

    # The rounding of the weights remains, and that of the inputs is accounted for.
    assert misfit(inputs) < 0.85 * misfit(hidden) < 0.02
    assert not own_cache.exists()


def test_w8a8_keeps_a_checkpoints_static_scales(rule_file):
    folder, path = FIXTURES / "ct_w8a8_static_moe", rule_file("- {match: {role: attention}, format: W8A8}")
    prompt = list(range(1, 20))
    assert np.array_equal(*(logits(folder, prompt, rules=rules, backend="torch") for rules in (path, None)))
    assert all("static" in choice.reason for choice in inspect(folder, rules=path).formats if choice.rule)


def test_a_scheme_and_rules_that_gguf_cannot_hold_work_together(tiny, rule_file, own_cache):
    """GGUF reorders the rows of Granite's queries and keys, which the rule then rounds."""
    source, path = tiny("granite"), rule_file("- {match: {role: attention}, format: W8A16_G32}")
    actual = logits(source.folder, scheme="Q8_0", rules=path, backend="torch")
    assert 1e-4 < distance(actual, source.logits[: len(PROMPT)]) < 0.03
    (entry,) = own_cache.glob("models/*/*.gguf")
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(entry).tensors}
    assert (types["blk.0.attn_q.weight"], types["blk.0.ffn_up_exps.weight"]) == ("F32", "Q8_0")


def test_a_grouped_scheme_rounds_the_blocks_matrices(tiny):
    source = tiny("qwen3-moe")
    assert 1e-4 < distance(logits(source.folder, scheme="w8a16", backend="torch"), source.logits[: len(PROMPT)]) < 0.05
    groups = inspect(source.folder, scheme="W4A16_G32").weights
    assert {group.role for group in groups if group.format == "W4A16_G32"} == {"attention", "expert"}


def test_the_disk_cache_never_serves_pages_of_other_rules(tiny, rule_file, own_cache):
    def cached_tokens(format=None, **options):
        rules = format and rule_file(f"- {{match: {{name: '*.0.*k_proj'}}, format: {format}}}")
        with skerry.load(
            tiny("qwen3-moe").folder, rules=rules, persist_cache="64MiB", backend="torch", threads=1, **options
        ) as model:
            return model.generate(TOKENS[:70], max_tokens=1).cached_tokens

    assert [cached_tokens(format) for format in (None, "W8A16", "W4A16", "W8A16")] == [0, 0, 0, 64]
    assert cached_tokens(scheme="W8A16") == 0


def test_a_plan_that_cannot_run_is_refused_before_quantizing(tiny, rule_file, own_cache):
    folder = tiny("granite").folder
    with pytest.raises(skerry.SkerryError, match="--map-device npu=cpu"):
        skerry.load(folder, rules=rule_file("- {match: {}, format: Q8_0, device: npu}"))
    with pytest.raises(skerry.SkerryError, match="memory"):
        skerry.load(folder, scheme="Q8_0", memory="1MiB")
    assert not own_cache.exists()


def test_inspect_shows_the_rule_behind_each_choice(tiny, rule_file, tmp_path, caplog):
    text = f"""
        - {{match: {{role: expert, layers: 1-}}, format: Q8_0, device: npu}}
        - {{match: {{role: expert, layers: 2}}, format: Q4_0}}
        - {{match: {{role: norm}}, format: Q4_0}}
        - {{match: {{name: "*v_prj*"}}, device: cpu}}
        - {{match: {{role: head}}, format: Q6_K, dump: '{tmp_path / "dumps"}'}}
    """
    folder, path = tiny("qwen3-moe").folder, rule_file(text, "r.yaml")
    arguments = ["inspect", str(folder), "--rules", str(path), "--map-device", "npu=cpu", "--memory", "1GiB"]
    shown = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    ruled = [(line["role"], line["layers"], line["format"], line["rule"]) for line in shown["formats"] if line["rule"]]
    assert ruled == [("expert", "1-2", "Q8_0", "r.yaml:1"), ("head", "", "Q8_0", "r.yaml:5")]
    assert sum(line["bytes"] for line in shown["formats"]) == shown["weight_bytes"]
    assert [line["layers"] for line in shown["placement"] if line["reason"] == "r.yaml:1"] == ["1-2"]
    assert [(device["device"], device["available_bytes"]) for device in shown["devices"]] == [("cpu", 1 << 30)]
    assert [line["role"] for line in shown["dumps"]] == ["head"] and not (tmp_path / "dumps").exists()
    problems = {remark["rule"]: remark["problem"] for remark in shown["idle_rules"]}
    assert problems.keys() == {"r.yaml:2", "r.yaml:3", "r.yaml:4"}
    assert "earlier rules" in problems["r.yaml:2"] and "cannot take it" in problems["r.yaml:3"]
    table = CliRunner().invoke(app, arguments).stdout
    assert all(text in table for text in (*problems.values(), "r.yaml:5; blocks of Q6_K do not divide the rows"))
    with caplog.at_level(logging.WARNING, "skerry"):
        skerry.load(
            folder, rules=rule_file("- {match: {name: '*v_prj*'}, device: cpu}"), backend="torch", threads=1
        ).close()
    assert "v_proj.weight" in caplog.text


@pytest.mark.parametrize("command", ["run", "serve", "eval", "bench", "inspect"])
def test_every_command_that_loads_takes_the_options(command):
    shown = CliRunner().invoke(app, [command, "--help"]).stdout
    assert all(option in shown for option in ("--scheme", "--rules", "--map-device", "--memory", "--kv"))
    assert ("--persist-cache" in shown) == (command in ("run", "serve"))


def test_a_list_needs_only_one_item_to_match_but_a_misspelt_pattern_is_reported(tiny, rule_file):
    rules = rule_file("""
        - match: {role: [expert, mlp, attention], name: ["*down_proj*", "*q_proj*", "*k_prj*"]}
          format: Q8_0
        """)
    (remark,) = inspect(tiny("qwen3-moe").folder, rules=rules).idle_rules
    assert remark.problem.startswith("has a pattern that matches nothing: no weight is called *k_prj*. The nearest")
