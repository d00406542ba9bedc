"""Requests, destinations, splits, licences and cards."""

import gc
import shutil
import sys
from collections import namedtuple

import gguf
import numpy as np
import pytest
import yaml
from markdown_it import MarkdownIt

import skerry
from skerry.errors import SkerryError
from skerry.formats import FORMATS
from skerry.layers.rebuilding import with_weights
from skerry.quantization.exports import Recipe, checked_request
from tests.llama_cpp import assert_llama_bench_runs
from tests.models.running import assert_same_logits, load
from tests.models.variants.hybrid import HYBRID
from tests.quantization.exporting import assert_holds, export, logits, output_for
from tests.quantization.models import copy_with_value
from tests.tiny import save_tiny


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("gguf", "Q4_K_M")),
        ({"format": "AWQ"}, ("awq", "W4A16")),
        ({"scheme": "w8a8"}, ("compressed-tensors", "W8A8")),
        ({"group_size": 128}, ("compressed-tensors", "W4A16_G128")),
        ({"scheme": "W3A16", "format": "gptq", "group_size": -1}, ("gptq", "W3A16_CHANNEL")),
    ],
)
def test_format_and_scheme_follow_from_each_other(options, expected):
    request = checked_request("out", **options)
    assert (request.format, request.scheme) == expected


@pytest.mark.parametrize(
    ("out", "options", "cause"),
    [
        ("out", {"scheme": "W3A16", "format": "awq"}, "awq cannot hold W3A16"),
        ("out", {"scheme": "W8A8", "format": "gptq"}, "gptq cannot hold W8A8"),
        ("out", {"scheme": "W8A8", "group_size": 64}, "no group size"),
        ("out", {"scheme": "W4A16", "format": "gguf"}, "GGUF cannot hold"),
        ("out", {"scheme": "Q4_0", "format": "gptq"}, "GGUF scheme"),
        ("out.gguf", {"scheme": "W4A16"}, "Drop .gguf"),
        ("out.gguf", {"group_size": 64}, "Drop --group-size"),
        ("out", {"scheme": "W4A16_G32", "group_size": 64}, "differ"),
        ("out", {"group_size": 1.5}, "whole number"),
        ("out", {"split_size": "big"}, "must be a size"),
        ("out", {"split_size": 0}, "split_size"),
        ("out/", {}, "names a folder"),
        ("out-00001-of-00002.gguf", {}, "like a shard"),
        ("out", {"format": "exl2"}, "not available"),
    ],
)
def test_bad_requests_are_refused_before_the_model_is_opened(out, options, cause):
    with pytest.raises(SkerryError, match=cause):
        skerry.quantize("/no/such/model", out, effort="fast", **options)


def test_a_gguf_source_cannot_make_a_folder(dense, tmp_path):
    export(dense, tmp_path / "m.gguf", "Q8_0")
    with pytest.raises(SkerryError, match="Hugging Face folder"):
        output_for(tmp_path / "m.gguf", tmp_path / "out", "W4A16")


@pytest.mark.posix
def test_force_replaces_an_earlier_output_and_nothing_else(dense, tmp_path):
    out = tmp_path / "out"
    skerry.quantize(dense, out, format="gptq", effort="fast", split_size="400KB", card=True, progress=False)
    with pytest.raises(SkerryError, match="pass --force"):
        output_for(dense, out, "W4A16")
    (out / "results").mkdir()
    (out / "results/scores.csv").write_text("precious")
    for folder in (out, out / "results", shutil.copytree(dense, tmp_path / "other model")):
        with pytest.raises(SkerryError, match="even with --force"):
            output_for(dense, folder, "W4A16", force=True)
    shutil.rmtree(out / "results")
    (tmp_path / "link").symlink_to(out)
    export(dense, tmp_path / "link", "W8A16", force=True)
    assert names(out) == ["config.json", "generation_config.json", "model.safetensors"]
    assert names(tmp_path) == ["link", "other model", "out"]
    for place in (out, tmp_path / "link", tmp_path):
        with pytest.raises(SkerryError, match="being quantized"):
            output_for(out, place, "W4A16", force=True)


def test_places_that_cannot_be_renamed_are_refused_early(dense, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SkerryError, match="current folder"):
        output_for(dense, ".", "W4A16")
    with pytest.raises(SkerryError, match="absent does not exist"):
        output_for(dense, "absent/out", "W4A16")


def test_a_failure_leaves_the_earlier_folder(dense, tmp_path, monkeypatch):
    out, source = tmp_path / "out", tmp_path / "source"
    export(dense, out, "W4A16")
    before = (out / "model.safetensors").read_bytes()
    for name in ("model.layers.2.mlp.up_proj.weight", "model.norm.weight"):
        with pytest.raises(SkerryError, match=f"{name}.*NaN"):
            export(copy_with_value(dense, source, name, np.nan), out, "W8A16", force=True)
        gc.collect()  # the error holds a map of the source, which Windows would not delete
        shutil.rmtree(source)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(1000))
    with pytest.raises(SkerryError, match="Not enough disk space"):
        export(dense, out, "W8A16", force=True)
    assert (names(tmp_path), (out / "model.safetensors").read_bytes()) == (["out"], before)


def test_split_files(dense, tmp_path):
    out = tmp_path / "m.gguf"
    model, weights = export(dense, out, "Q8_0", split_size="500KB")
    shards = sorted(tmp_path.iterdir())
    assert names(tmp_path) == [f"m-{number:05}-of-00003.gguf" for number in (1, 2, 3)]
    assert max(path.stat().st_size for path in shards) <= 500_000
    readers = list(map(gguf.GGUFReader, shards))
    assert [reader.fields["split.no"].contents() for reader in readers] == [0, 1, 2]
    assert sum(len(reader.tensors) for reader in readers) == readers[2].fields["split.tensors.count"].contents()
    del readers  # and their maps
    assert_holds(shards[0], model, weights)
    with pytest.raises(SkerryError, match="already exists"):
        output_for(dense, out, split_size="1MB")
    with pytest.raises(SkerryError, match="being quantized"):
        output_for(shards[0], out, split_size="1MB", force=True)
    with pytest.raises(SkerryError, match=r"token_embd.weight takes [\d,]+ bytes"):
        export(dense, out, "Q8_0", split_size="50KB", force=True)
    export(dense, out, "Q8_0", split_size="48GB", force=True)
    assert names(tmp_path) == ["m.gguf"]
    export(dense, out, "Q8_0", split_size="500KB", force=True)
    assert sorted(tmp_path.iterdir()) == shards  # the earlier file would pass for the new model


@pytest.mark.parametrize("options", [{"scheme": "Q8_0"}, {"format": "gptq"}])
def test_any_name_will_do(dense, tmp_path, options):
    star = "" if sys.platform == "win32" else "*"  # which no name there may hold
    out, rules = tmp_path / "mes modèles" / f"[v2] {star}é {{0}} 100% 模型.v1", tmp_path / "règles [1].yaml"
    out.parent.mkdir()
    given = {"split_size": "500KB", "card": True, "save_rules": rules, "calibration_tokens": 64, "threads": 1}
    for force in (False, True):
        made = skerry.quantize(dense, out, force=force, progress=False, **given, **options)
    assert len(load(made.path).decoder.blocks) == 3
    endings = [name.removeprefix(out.name) for name in names(out.parent)]
    assert endings == ([""] if out.is_dir() else [*(f"-{n:05}-of-00003.gguf" for n in (1, 2, 3)), ".md"])


def test_llama_cpp_runs_split_files(mixture, llama_cpp, tmp_path):
    export(mixture, tmp_path / "m.gguf", "Q8_0", split_size="1MB")
    first, _, *_ = sorted(tmp_path.iterdir())
    assert_llama_bench_runs(llama_cpp, first)


def test_a_weight_rounded_in_the_files_column_order_runs_and_is_written_as_it_is(tmp_path):
    save_tiny(tmp_path / "model", "qwen3_5_moe_text", **HYBRID | {"linear_value_head_dim": 16})
    model, weights = export(tmp_path / "model", tmp_path / "m.gguf", "Q4_0")
    moved = next(weight for weight in weights if weight.gguf_name == "blk.0.ssm_out.weight")
    assert (model.gguf_columns(moved) != np.arange(96)).any()
    rounded, stored = model.gguf_weight(moved, weights[moved]), load(tmp_path / "m.gguf").checkpoint.tensors
    assert rounded.format is stored[moved.gguf_name].format is FORMATS["Q4_0"]
    np.testing.assert_array_equal(stored[moved.gguf_name].read(), rounded.parts[0].rows(0, 192))
    assert_same_logits(logits(load(tmp_path / "m.gguf").decoder), logits(with_weights(model.decoder, weights)))


@pytest.fixture
def from_the_hub(dense, tmp_path):
    folder = shutil.copytree(dense, tmp_path / "models--acme--Tiny_1/snapshots/0123")
    card = "\ufeff---\nlicense: other\nlicense_name: 1.0\nbase_model:\n- acme/base\n- ../odd path\n---\n# Tiny\n"
    (folder / "readme.md").write_bytes(card.replace("\n", "\r\n").encode())
    return folder


def test_licence_base_model_and_recipe_are_in_the_header(from_the_hub, tmp_path):
    output = output_for(from_the_hub, tmp_path / "m.gguf", "Q5_K_S")
    weights = {weight: output.encoded(weight, format) for weight, format in output.plan().items()}
    output.write(weights, Recipe(None, {"effort": "calibrated", "seed": -3, "bits": 4.5}), 1, lambda amount: None)
    fields = {key: field.contents() for key, field in gguf.GGUFReader(tmp_path / "m.gguf").fields.items()}
    assert {key: value for key, value in fields.items() if key.startswith(("general.", "quantize."))} == {
        "general.architecture": "llama",
        "general.name": "Tiny_1",
        "general.license": "other",
        "general.license.name": "1.0",
        "general.source.repo_url": "https://huggingface.co/acme/Tiny_1",
        "general.base_model.count": 1,
        "general.base_model.0.organization": "acme",
        "general.base_model.0.name": "base",
        "general.base_model.0.repo_url": "https://huggingface.co/acme/base",
        "general.file_type": gguf.LlamaFileType.MOSTLY_Q5_K_M,
        "general.quantization_version": 2,
        "quantize.skerry.effort": "calibrated",
        "quantize.skerry.seed": -3,
        "quantize.skerry.bits": 4.5,
    }


@pytest.mark.parametrize("card", [b"", b"---\nlicense: [a\n---\n", b"---\n- a\n---\n", b"\xff\xfe---"])
def test_a_card_that_cannot_be_read_gives_no_licence(dense, tmp_path, card):
    (shutil.copytree(dense, tmp_path / "model") / "README.md").write_bytes(card)
    export(tmp_path / "model", tmp_path / "m.gguf", "Q8_0")
    assert "general.license" not in load(tmp_path / "m.gguf").checkpoint.metadata


def test_the_card_keeps_text_as_text(from_the_hub, tmp_path):
    text = "a|b <img src=x> [c](http://d) *e* _f_ `g` &amp; \\ Q4_K_M\n# h"
    output, recipe = output_for(from_the_hub, tmp_path / "m.gguf", "Q8_0", card=True), Recipe("Q8_0", {"text": text})
    written = output.write({}, recipe, 1, lambda amount: None)
    _, front, body = output.write_card(written, recipe, {"KL divergence": "0.0123"}).read_text().split("---\n", 2)
    assert yaml.safe_load(front).items() >= {("license_name", "1.0"), ("base_model", "acme/Tiny_1")}
    lines = [token.children for token in MarkdownIt().enable("table").parse(body) if token.type == "inline"]
    assert {text.replace("\n", " "), "0.0123"} <= {pieces[0].content for pieces in lines if len(pieces) == 1}
    (tmp_path / "m.gguf").unlink()
    with pytest.raises(SkerryError, match=r"m\.md already exists"):
        output_for(from_the_hub, tmp_path / "m.gguf", card=True)


@pytest.mark.posix
@pytest.mark.parametrize("name", ["LICENSE", "chat_template.jinja", "README.md", "additional_chat_templates/a.JINJA"])
@pytest.mark.parametrize("private", ["key", "clone/.git/config"])
def test_a_link_cannot_carry_a_private_file_into_the_output(dense, tmp_path, name, private):
    clone = shutil.copytree(dense, tmp_path / "clone")
    (clone / ".git").mkdir()
    (tmp_path / private).write_text("secret")
    (clone / "hop").symlink_to(tmp_path / private)
    (clone / name).parent.mkdir(exist_ok=True)
    (clone / name).symlink_to(clone / "hop")
    for out, scheme in (("out", "W8A16"), ("out.gguf", "Q8_0")):
        with pytest.raises(SkerryError, match=f"{name} is a link to .* outside the model"):
            skerry.quantize(clone, tmp_path / out, scheme=scheme, effort="fast")


@pytest.mark.posix
def test_a_fine_tune_may_link_to_its_base_model_and_to_files_that_are_not_copied(dense, tmp_path):
    base, tuned = (shutil.copytree(dense, tmp_path / name) for name in ("base", "tuned"))
    for target in (base / "LICENSE", tmp_path / "trainer_state.json"):
        target.write_text("{}")
        (tuned / target.name).symlink_to(target)
    skerry.quantize(tuned, tmp_path / "out", scheme="W8A16_G32", effort="fast")
    assert (tmp_path / "out/LICENSE").read_text() == "{}"
    assert not (tmp_path / "out/trainer_state.json").exists()


@pytest.mark.posix
def test_a_folder_of_links_to_one_model_is_that_model(dense, tmp_path):
    real, links = shutil.copytree(dense, tmp_path / "real"), tmp_path / "links"
    (real / "LICENSE").write_text("terms")
    links.mkdir()
    for path in real.iterdir():
        (links / path.name).symlink_to(path)
    skerry.quantize(links, tmp_path / "out", scheme="W8A16_G32", effort="fast")
    assert (tmp_path / "out/LICENSE").read_text() == "terms"
