"""Reading and writing rule files."""

import random
from pathlib import Path
from types import SimpleNamespace

import pytest

from skerry import SkerryError, patterns
from skerry.formats import F32, FORMATS, GroupedScheme, format_name, format_named
from skerry.planning import plan_formats
from skerry.rules import Match, Rule, read_rule_file, subject, write_formats
from skerry.rules.devices import mapped_device, read_device_map
from skerry.rules.layer_ranges import Layers
from tests.models.running import load
from tests.rules.support import read_rules

# Users keep files like this one. It must read the same in every later release.
EVERY_KEY = """\
# a comment
- match: {role: router}
  format: F32

- match: {name: "*embed_tokens*"}
  format: Q6_K
  device: cpu
- match: {role: expert, layers: 4-47}
  generate_device: cpu
  prefill_device: cuda:1
  prefill_threshold: 64
- match: {regex: 'q_proj', gguf_name: "blk.*", layers: [0, 2-3, 010-]}
  device: cuda
  generate_device: cpu
  format: W4A16
- match: {role: [attention, shared_expert], layers: 0}
  dump: dumps/
"""
ITS_RULES = [
    Rule(Match(role="router"), F32),
    Rule(Match(name="*embed_tokens*"), FORMATS["Q6_K"], "cpu", "cpu"),
    Rule(Match(role="expert", layers=Layers((range(4, 48),))), None, "cpu", "cuda:1", 64),
    Rule(
        Match(regex="q_proj", gguf_name="blk.*", layers=Layers((range(1), range(2, 4), range(10, 100_000)))),
        GroupedScheme("int4", 128),
        "cpu",
        "cuda",
    ),
    *(
        Rule(Match(role=role, layers=Layers((range(1),))), dump=Path("dumps"))
        for role in ("attention", "shared_expert")
    ),
]


@pytest.mark.parametrize(
    "saved",
    [
        EVERY_KEY.encode(),
        EVERY_KEY.replace("\n", "\r\n").encode("utf-8-sig"),
        EVERY_KEY.encode("utf-16"),
        EVERY_KEY.replace("F32\n", "F32 \t\n").replace("device: ", "device:\t"),
        f"---\n{EVERY_KEY}...\n".encode(),
        EVERY_KEY.replace("role", "Role").replace("router", "Router").replace("Q6_K", "q6_k").replace("cpu", "CPU"),
    ],
    ids=["plain", "Windows", "UTF-16", "tabs", "markers", "letter case"],
)
def test_every_key_reads_as_it_always_has(rule_file, saved):
    assert read_rules(rule_file(saved)) == ITS_RULES


def test_anchors_merges_and_empty_files(rule_file):
    text = "- &a {match: {role: head}, format: Q8_0}\n- {<<: *a, match: {role: mlp}}"
    assert read_rules(rule_file(text)) == [Rule(Match(role=role), FORMATS["Q8_0"]) for role in ("head", "mlp")]
    assert read_rules(rule_file("# nothing yet\n")) == []


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("W4A16_G128", GroupedScheme("int4", 128)),
        ("W3A16_G32_ASYM", GroupedScheme("int3", 32, zero_points=True)),
        ("W8A16_CHANNEL", GroupedScheme("int8", None)),
        ("W8A8", GroupedScheme("int8", None, activations="dynamic")),
        ("W8A8_STATIC", GroupedScheme("int8", None, activations="static")),
        ("FP8", GroupedScheme("e4m3", None)),
    ],
)
def test_format_names(name, scheme):
    assert (format_named(name.lower()), format_name(scheme)) == (scheme, name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- match: {}\n  fromat: Q4_K", "line 2: .*Did you mean format"),
        ("- format: Q4_K\n  match: {layer: 3}", "line 2: .*Did you mean layers"),
        ("\n#\n- match: {role: experts}\n  device: cpu", "line 2: .*Did you mean expert\\?"),
        ("- match: {}\n  format: Q4_KK", "line 2: .*Did you mean Q4_K\\?"),
        ("- match: {}\n  format: q4_k_m", "line 2: Q4_K_M is a mix of formats. Give it as --scheme"),
        ("- match: {}\n  device: cdua", "line 2: .*Did you mean cuda"),
        ("- match: {}\n  device: gpu", "Did you mean cuda"),
        ("- match: {layers: 7-3}\n  device: cpu", "line 1: layers takes"),
        ("- match: {layers: -1}\n  device: cpu", "line 1: layers takes"),
        ("- match: {regex: '('}\n  device: cpu", "line 1: .*not a regular expression"),
        ("- match: {regex: '((a{999}){999}){999}'}\n  device: cpu", "repeat counts"),
        ("- match: {regex: '((a{0000000000999}){999,})'}\n  device: cpu", "repeat counts"),
        ("- match: {regex: '%s'}\n  device: cpu" % ("(" * 20 + "a" + ")+" * 20), "repeat counts"),
        ('- match: {regex: "(?x)(a{9#\\n99}){9#\\n99}"}\n  device: cpu', "special group"),
        ('- match: {regex: "a\\.b"}\n  device: cpu', "Single quotes keep a backslash"),
        ("- match: {layers: [&a '" + "1," * 2000 + "1'" + ", *a" * 1000 + "]}", "what its aliases stand for"),
        ("- match: {}\n  dump: ~no-such-user/dumps", "user who does not exist"),
        ("- match: {name: *q_proj*}\n  device: cpu", "line 1: .*Put quotes"),
        ("- match: {}\n  format: F32\n  match: {}", "line 3: match is given twice"),
        ("- match: {}\n  format:", "format needs one value"),
        ("- match: {}\n  dump: true", "dump takes a folder"),
        ("- match: {role: head}", "sets nothing"),
        ("- format: F32", "has no match"),
        ("match: {}\nformat: F32", "is a YAML list"),
        ("- match: {}\n\tformat: F32", "line 2: This is not valid YAML"),
        ("- match: !!python/object/apply:os.getcwd []", "no YAML tags"),
        ("- match: {}\n  format:\xa0F32\n- match: {}", r"line 2: .*format:\\xa0F32"),
        ("- &a [*a]", "not defined"),
        ("- &a0 [x, x]\n" + "".join(f"- &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60)), "what its aliases stand for"),
        ("[" * 50, "may nest"),
        ("[" * 5000, "may nest"),
        ("- {device: cpu, match: {name: &a [%s], regex: *a, gguf_name: *a}}" % ("x," * 500), "may hold 10,000 rules"),
        (b"#" * (1 << 20) + b"\n", "larger than the 1 MiB"),
        (b"GGUF\x03\x00\x00\xff", "not UTF-8 text"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_mistakes_are_named(rule_file, text, message):
    with pytest.raises(SkerryError, match=message):
        read_rules(rule_file(text))


def test_a_runaway_regular_expression_is_stopped(tiny, rule_file, monkeypatch):
    monkeypatch.setattr(patterns, "SEARCH_SECONDS", 0.01)
    path = rule_file("- {match: {regex: '^(.|..?|.*)*(.*)*\\2\\1[0-9]$'}, device: cpu}")
    with pytest.raises(SkerryError, match=r"yaml:1: The regular expression .* takes more than"):
        read_rules(path, load(tiny("qwen3-moe").folder))


def test_the_time_for_all_matching_is_checked_before_each_search(tiny, rule_file, monkeypatch):
    searches = []
    monkeypatch.setattr(subject, "time", SimpleNamespace(thread_time=lambda: 7.0 * len(searches)))
    monkeypatch.setattr(Match, "fits_name", lambda match, name: not match.regex or searches.append(name))
    path = rule_file("- {match: {role: expert, regex: slow}, device: cpu}")
    with pytest.raises(SkerryError, match=r"yaml:1: Matching took more than 20 s"):
        read_rules(path, load(tiny("qwen3-moe").folder))
    assert len(searches) == 3


@pytest.mark.parametrize(
    ("variant", "match", "endings"),
    [
        ("qwen3-moe", "name: lm_head", ["lm_head.weight"]),
        ("qwen3-moe", "name: '*.1.mlp.experts.*.down_proj.weight'", ["1.mlp.experts.down_proj.weight"]),
        ("qwen3-moe", "name: '*up_proj*', layers: 1", ["experts.up_proj.weight"]),
        ("qwen3-moe", "regex: 'gate_up_proj$', layers: 1", ["experts.gate_proj.weight", "experts.up_proj.weight"]),
        ("mixtral", "name: '*.w2.weight', layers: 0", ["experts.down_proj.weight"]),
        ("granite", "name: '*output_linear*', layers: 0", ["experts.down_proj.weight"]),
        ("granite", "role: head", ["embed_tokens.weight"]),
        ("deepseek-v3", "name: '*kv_b_proj*', layers: 0", ["k_b_proj.weight", "v_b_proj.weight"]),
    ],
)
def test_patterns_reach_weights_by_the_names_that_checkpoints_use(tiny, rule_file, variant, match, endings):
    model = load(tiny(variant).folder)
    (rule,) = read_rules(rule_file(f"- {{match: {{{match}}}, device: cpu}}"), model)
    names = [weight.name for weight in model.decoder.weights if rule.match.holds_for(weight)]
    assert len(names) == len(endings) and all(map(str.endswith, names, endings))


@pytest.mark.parametrize(
    ("match", "reason"),
    [
        ("name: '*q_porj*'", "The nearest name is model.layers.0.self_attn.q_proj.weight"),
        ("gguf_name: 'blk.*.atn_v.weight'", "The nearest name is blk.0.attn_v.weight"),
        ("role: shared_expert", "the model has no shared_expert"),
        ("name: 'model.layers.7.*'", "layers are 0-2"),
        ("layers: 9-", "layers are 0-2"),
        ("name: '*.experts.3.*'", "must take all of them"),
        ("role: head, layers: 0", "all of its conditions"),
    ],
)
def test_a_rule_that_matches_nothing_says_why(tiny, rule_file, match, reason):
    path = rule_file(f"- {{match: {{}}, device: cpu}}\n- {{match: {{{match}}}, format: F16}}", "r.yaml")
    (remark,) = read_rule_file(path).fit(load(tiny("qwen3-moe").folder)).remarks
    assert remark.rule == "r.yaml:2" and reason in remark.problem


def test_device_maps():
    assert read_device_map(["NPU=cpu, cuda:1=cuda:0", "xpu=cuda"]) == {"npu": "cpu", "cuda:1": "cuda:0", "xpu": "cuda"}
    device_map = {"npu": "cuda", "npu:2": "cpu", "cuda": "cpu", "xpu:0": "mps"}
    names = ("npu", "npu:1", "npu:2", "cuda:7", "xpu", "xpu:1")
    assert [mapped_device(name, device_map) for name in names] == ["cuda", "cuda:1", "cpu", "cpu", "mps", "xpu:1"]
    for wrong in ("npu", {"npu": 3}, ["npu=cpu", "npu=cuda"], {"npu": "cpus"}):
        with pytest.raises(SkerryError, match="device"):
            read_device_map(wrong)


def test_written_rules_read_back_and_never_replace_a_file_unasked(tmp_path):
    write_formats(tmp_path / "r.yaml", {"lm_head.weight": F32})
    assert read_rules(tmp_path / "r.yaml") == [Rule(Match(name="lm_head.weight"), F32)]
    with pytest.raises(SkerryError, match="already exists"):
        write_formats(tmp_path / "r.yaml", {})
    write_formats(tmp_path / "r.yaml", {}, force=True)
    assert read_rules(tmp_path / "r.yaml") == []


def test_layers_are_merged(tmp_path):
    formats = ["Q6_K", "Q4_K", "Q4_K", "Q4_K", "Q6_K"]
    chosen = {
        f"model.layers.{layer}.mlp.{part}.weight": FORMATS[format if part == "up" else "Q8_0"]
        for layer, format in enumerate(formats)
        for part in ("up", "down")
    }
    write_formats(tmp_path / "r.yaml", chosen)
    assert (tmp_path / "r.yaml").read_text() == (
        "- match: {name: model.layers.*.mlp.up.weight, layers: '0, 4'}\n  format: Q6_K\n"
        "- match: {name: model.layers.*.mlp.down.weight, layers: 0-4}\n  format: Q8_0\n"
        "- match: {name: model.layers.*.mlp.up.weight, layers: 1-3}\n  format: Q4_K\n"
    )


@pytest.mark.parametrize("variant", ["granite", "deepseek-v3"])
def test_merging_never_changes_the_plan(tiny, tmp_path, variant):
    model, rng = load(tiny(variant).folder), random.Random(0)
    formats = [format_named(name) for name in ("Q8_0", "Q4_0", "W4A16_G32")]

    for _ in range(5):
        chosen = {weight.name: rng.choice(formats) for weight in rng.sample(model.decoder.weights, 25)}
        write_formats(tmp_path / "r.yaml", chosen, force=True)
        rules = [Rule(Match(name=name), format) for name, format in chosen.items()]
        assert plan_formats(model, None, read_rules(tmp_path / "r.yaml", model)) == plan_formats(model, None, rules)
