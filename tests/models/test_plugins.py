"""Architectures that another installed package declares."""

import re
import sys
from pathlib import Path

import pytest

import skerry
from skerry.errors import SkerryError
from skerry.planning import plan_formats
from tests.models.editing import edited, export
from tests.models.running import TOKENS, assert_same_logits, load, torch_logits

PLUGIN = """
from dataclasses import replace
from skerry.formats import F16
from skerry.models.architectures import qwen3
from skerry.rules import Match, Rule

ARCHITECTURE = replace(
    qwen3.ARCHITECTURE,
    model_type="puffin",
    gguf_name="puffin",
    quantization_rules=lambda scheme: [Rule(Match(role="head"), F16)],
)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(package, source):
        site = tmp_path / package
        record = site / f"{package}-1.0.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (record / "entry_points.txt").write_text(f"[skerry.architectures]\n{package} = {package}:ARCHITECTURE\n")
        (site / f"{package}.py").write_text(source)
        monkeypatch.syspath_prepend(site)

    yield install
    for package in ("puffin", "broken"):
        sys.modules.pop(package, None)


def test_a_plugin_runs_from_a_folder_and_from_gguf_with_its_own_rules(tiny, tmp_path, install):
    install("puffin", PLUGIN)
    install("broken", "import not_installed")
    model = load(edited(tiny("qwen3").folder, tmp_path, model_type="puffin"))
    for loaded in (model, load(export(model, tmp_path / "model.gguf"))):
        assert loaded.architecture == "puffin"
        assert_same_logits(torch_logits(loaded), tiny("qwen3").logits)
    assert plan_formats(model, "Q4_0")[model.decoder.head.projection.weight].name == "F16"


def test_the_manuals_example_loads_and_quantizes(tiny, tmp_path, install):
    manual = (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text("utf-8")
    install("puffin", re.search(r"```python\n(# skerry_puffin.py\n.*?)```", manual, re.DOTALL)[1])
    folder = edited(tiny("qwen3-moe").folder, tmp_path, model_type="puffin", intermediate_size=96)
    skerry.quantize(folder, tmp_path / "puffin.gguf", scheme="F32", threads=1)
    for path in (folder, tmp_path / "puffin.gguf"):
        with skerry.load(path, threads=1) as model:
            assert_same_logits(model.logits(TOKENS), tiny("qwen3-moe").logits)


@pytest.mark.parametrize(
    ("source", "fault"),
    [("import not_installed", "No module named 'not_installed'"), ("ARCHITECTURE = 1", "is not an")],
)
def test_a_broken_plugin_is_named_and_leaves_other_models_alone(tiny, tmp_path, install, source, fault):
    install("puffin", PLUGIN)
    install("broken", source)
    assert load(tiny("qwen3").folder).architecture == "qwen3"
    assert "broken" not in sys.modules
    with pytest.raises(SkerryError, match=f"architecture auk .*puffin.*{fault}.*uninstall the package broken"):
        load(edited(tiny("qwen3").folder, tmp_path, model_type="auk"))


@pytest.mark.parametrize(
    ("slip", "cause"),
    [
        ('builder.routing(0, "sigmod")', "`scores` is 'sigmod'"),
        ("builder.routing(0, group_rank=3)", "`group_rank` is 3"),
        ('builder.attention(0, norms="heads")', "`norms` is 'heads'"),
        ('Name("mlp.gate", "ffn_gate_inp", "ruoter")', "role of mlp.gate is 'ruoter'"),
    ],
)
def test_a_slip_in_a_plugin_is_named(tiny, tmp_path, install, slip, cause):
    architecture = f"Architecture('puffin', 'puffin', lambda builder: {slip}, config_defaults={{}})"
    install("puffin", f"from skerry.models import Architecture, Name\nARCHITECTURE = {architecture}")
    with pytest.raises(SkerryError, match=cause):
        load(edited(tiny("qwen3-moe").folder, tmp_path, model_type="puffin"))
