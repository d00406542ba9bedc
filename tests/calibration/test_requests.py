"""Requests and sources at the edges of what the calibrated efforts are for."""

import os
import shutil

import gguf
import numpy as np
import pytest

import skerry
from skerry import SkerryError
from skerry.quantization import footprint, pipeline, tuning
from skerry.quantization.calibration import draw_samples
from skerry.quantization.stages import stages_of
from skerry.text import load_text
from tests.calibration.support import TOKENS, quantize, spy
from tests.layouts.make_fixtures import FIXTURES
from tests.models.running import load, relative_errors
from tests.quantization.importance_files import write_gguf
from tests.quantization.models import copy_with_value, tensors_in
from tests.text.tiny_tokenizer import save_tokenizer
from tests.tiny import save_tiny


@pytest.mark.parametrize("format", ["gguf", "awq"])
def test_a_size_that_leaves_no_choice_gives_what_the_rules_or_the_format_fix(structured, tmp_path, format):
    (rules := tmp_path / "rules.yaml").write_text("- match: {name: '*'}\n  format: Q5_0\n")
    options, expected = ({"rules": rules}, "Q5_0") if format == "gguf" else ({}, "W4A16_G32")
    made = quantize(structured[0], tmp_path / "out", bits=8, format=format, effort="fast", **options)
    assert set(made.formats) - {"F32", "BF16"} == {expected}


def test_a_scheme_that_rounds_nothing_is_measured_but_not_calibrated(structured, tmp_path, monkeypatch):
    calibrations = spy(monkeypatch, pipeline, "calibrated")
    assert quantize(structured[0], tmp_path / "out.gguf", scheme="BF16").divergence.kl_divergence < 1e-6
    assert not calibrations


def test_a_mix_passes_over_the_formats_whose_range_a_weight_exceeds(structured, tmp_path):
    large = copy_with_value(structured[0], tmp_path / "large", "model.layers.1.self_attn.o_proj.weight", 1e5)
    made = quantize(large, tmp_path / "out.gguf", bits=6, calibration_tokens=256)
    stored = next(each for each in gguf.GGUFReader(made.path).tensors if each.name == "blk.1.attn_output.weight")
    assert gguf.dequantize(stored.data, stored.tensor_type)[-1, -1] == pytest.approx(1e5, rel=0.01)


@pytest.mark.parametrize("variant", ["granite", "qwen3.5"])
def test_a_quantized_source_with_room_to_spare_is_copied(tiny, tmp_path, variant, monkeypatch):
    source = quantize(tiny(variant).folder, tmp_path / "source.gguf", scheme="Q4_0", effort="fast")
    found = spy(monkeypatch, pipeline, "Knowledge")
    made = quantize(source.path, tmp_path / "out.gguf", size="1GiB", calibration_tokens=256)
    assert tensors_in(made.path) == tensors_in(source.path)
    statistics, weights = found[0][0], load(source.path).decoder.weights
    effects = [sum(statistics.effects(weight)) for weight in weights if weight.format.name == "Q4_0"]
    assert np.median(effects) > 1e-4  # a probe in the source's own format would show none


@pytest.mark.parametrize("scheme", ["Q4_0", "W4A16_G32"])
def test_an_importance_matrix_is_in_ggufs_order_of_columns_for_any_output(tiny, tmp_path, scheme, monkeypatch):
    model = load(tiny("qwen3.5").folder)
    weight = next(weight for weight in model.decoder.weights if weight.gguf_name.endswith("ssm_out.weight"))
    last = [each for each in model.decoder.weights if each.layer is not None and len(each.shape) == 2][-1]
    sums = np.arange(weight.shape[-1]) + 2.0
    entries = {last.gguf_name: ([np.full(last.shape[-1], 2)], [1]), weight.gguf_name: ([sums], [1])}
    runs = spy(monkeypatch, pipeline._Run, "round", fail_at=1)
    with pytest.raises(KeyboardInterrupt):
        matrix = write_gguf(tmp_path / "matrix", entries)
        quantize(model.checkpoint.path, tmp_path / "out", scheme=scheme, calibration=matrix)
    known = runs[0][0].known
    weight = next(each for each in known.importance if each.name == weight.name)
    with known.of(stages_of(runs[0][0].output.model.decoder)[weight.layer + 1]) as matrices:
        ranks = matrices.metric(weight, 0).importance.argsort()
    expected = np.arange(len(sums)) if scheme == "Q4_0" else runs[0][0].output.model.gguf_columns(weight)
    assert ranks.tolist() == expected.tolist()


@pytest.mark.parametrize("tokens", [1, 100, 256, 600])
def test_the_held_out_text_is_never_learnt_from(structured, tokens):
    model = load(structured[0])
    samples = draw_samples(model.decoder, load_text(model.checkpoint), None, tokens, 0)
    assert 0 < samples.tokens <= tokens
    assert sum(map(len, samples.held_out)) >= 256
    learnt, judged = samples.for_tuning()
    for used, apart in ((learnt, samples.held_out), (learnt, judged), (judged, samples.held_out)):
        assert not any(ours[:5] == theirs[: len(ours[:5])] for ours in used for theirs in apart)


def test_a_short_file_is_measured_on_little_text(tmp_path):
    save_tokenizer(tmp_path)
    (text := tmp_path / "text").write_text("The quick brown fox jumps over the lazy dog. " * 20)
    save_tiny(tmp_path, vocab_size=320, num_hidden_layers=1)
    assert quantize(tmp_path, tmp_path / "out", calibration=text, calibration_tokens=10**5).divergence.tokens == 256


def test_too_little_text_to_tune_on_is_refused_before_calibrating(structured, tmp_path, monkeypatch):
    calibrations = spy(monkeypatch, pipeline, "calibrated")
    with pytest.raises(SkerryError, match="longer calibration text"):
        quantize(structured[0], tmp_path / "out", effort="tuned", calibration_tokens=1)
    assert not calibrations


@pytest.mark.parametrize(
    ("shape", "limit", "options", "message"),
    [
        ({"num_local_experts": 64}, 4 << 20, {}, r"Calibrating layer 0 needs at least 7\.\d MiB"),
        ({"intermediate_size": 2048, "num_local_experts": 3}, 32 << 20, {}, r"Rounding .*down.* 40\.0 MiB"),
        ({}, 8 << 20, {"effort": "tuned"}, r"Tuning layer 0 on 2,048 tokens .* 14\.\d MiB.*--calibration-tokens"),
    ],
)
def test_what_cannot_fit_in_memory_is_refused_before_calibrating(tmp_path, monkeypatch, shape, limit, options, message):
    save_tiny(tmp_path, "granitemoe", num_hidden_layers=1, **shape)
    calibrations = spy(monkeypatch, pipeline, "calibrated")
    monkeypatch.setattr(footprint, "memory_limit", lambda: limit)
    with pytest.raises(SkerryError, match=message):
        quantize(tmp_path, tmp_path / "out", device="cpu", **options)
    assert not calibrations
    assert quantize(tmp_path, tmp_path / "out", effort="fast").path.exists()


def test_tuning_never_resumes_from_that_of_another_scheme(structured, tmp_path, monkeypatch):
    def interrupted(decoder, start, learnt, judged, keep, folder, *rest):
        folders.append(folder)
        raise KeyboardInterrupt

    folders = []
    monkeypatch.setattr(tuning, "tune", interrupted)
    for scheme in ("W4A16_G32", "W4A16_G32_ASYM", "W4A16_G32"):
        with pytest.raises(KeyboardInterrupt):
            quantize(structured[0], tmp_path / "out", scheme=scheme, effort="tuned")
    assert folders[0] == folders[2] != folders[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "matrix.gguf", "calibration": "matrix.gguf"}, "would replace matrix.gguf"),
        ({"out": "./rules", "rules": "rules"}, "would replace rules"),
        ({"out": "out.gguf", "rules": "rules", "save_rules": "rules"}, "under another name"),
        ({"out": "notes.gguf", "calibration": "notes.md", "card": True}, "would replace notes.md"),
        ({"out": "notes", "save_rules": "notes.md", "card": True}, "under another name"),
        ({"out": "m", "save_rules": "m-00001-of-00002.gguf", "split_size": "1MB"}, "under another name"),
    ],
)
def test_force_replaces_nothing_that_the_run_reads(structured, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    for name in ("matrix.gguf", "rules", "notes.md"):
        (tmp_path / name).write_text("[]")
    with pytest.raises(SkerryError, match=message):
        quantize(structured[0], force=True, **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["[]"] * 3


@pytest.mark.parametrize("name", ["config.json", "LICENSE", "readme.md"])
def test_force_replaces_no_file_of_the_source(structured, tmp_path, name):
    source = shutil.copytree(structured[0], tmp_path / "model")
    (source / name).touch()
    for options in ({"out": source / name}, {"out": tmp_path / "out", "save_rules": source / name}):
        with pytest.raises(SkerryError, match="another name"):
            quantize(source, force=True, **options)


@pytest.mark.parametrize("scheme", ["Q4_0", "W4A16"])
def test_a_read_only_folder_is_refused_before_calibrating(structured, tmp_path, monkeypatch, scheme):
    calibrations = spy(monkeypatch, pipeline, "calibrated")
    monkeypatch.setattr(os, "access", lambda path, mode: path != tmp_path)  # permissions do not bind root
    with pytest.raises(SkerryError, match="read-only"):
        quantize(structured[0], tmp_path / "out", scheme=scheme)
    assert not calibrations


def test_a_run_stops_once_it_finds_that_the_one_it_waited_for_wrote_its_output(structured, tmp_path, monkeypatch):
    out, calibrated, roundings = tmp_path / "out.gguf", pipeline.calibrated, spy(monkeypatch, pipeline._Run, "round")
    monkeypatch.setattr(pipeline, "calibrated", lambda *given: out.write_text("theirs") and calibrated(*given))
    with pytest.raises(SkerryError, match="already exists"):
        quantize(structured[0], out, scheme="Q4_0")
    assert (out.read_text(), roundings) == ("theirs", [])


def test_a_folder_that_is_stored_as_planned_is_copied(structured, tmp_path):
    first = quantize(structured[0], tmp_path / "first", scheme="W4A16_G32", effort="fast")
    second = quantize(first.path, tmp_path / "second", scheme="W4A16_G32")
    with skerry.load(first.path, threads=1) as theirs, skerry.load(second.path, threads=1) as ours:
        np.testing.assert_array_equal(ours.logits(TOKENS[0]), theirs.logits(TOKENS[0]))


@pytest.mark.parametrize("fixture", ["fp8_fused", "mxfp4", "gptq_moe_ordered", "ct_w8a8_static_moe"])
@pytest.mark.parametrize("format", ["gguf", "compressed-tensors"])
def test_a_quantized_folder_goes_through_every_step(tmp_path, monkeypatch, fixture, format):
    monkeypatch.setattr(tuning, "STEPS", 2)
    made = quantize(
        FIXTURES / fixture, tmp_path / "out", format=format, size="1GiB", effort="tuned", calibration_tokens=256
    )
    with skerry.load(FIXTURES / fixture, threads=1) as theirs, skerry.load(made.path, threads=1) as ours:
        expected, found = (model.logits(list(range(3, 35))) for model in (theirs, ours))
    assert np.median(relative_errors(found, expected)) < 0.08


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("options", [{"bits": 6}, {"scheme": "W8A8_STATIC"}, {"format": "awq"}], ids=str)
def test_matrices_of_zeros_or_next_to_nothing_give_finite_weights(tmp_path, monkeypatch, options):
    def initialize(name, tensor, generator):
        if "layers.0" in name and ("v_proj" in name or "gate_up_proj" in name):
            tensor *= 0 if "v_proj" in name else 1e-20
        elif "layers.1" in name and "down_proj" in name:
            tensor[0] = 0

    monkeypatch.setattr(tuning, "STEPS", 2)
    save_tiny(tmp_path, "granitemoe", initialize=initialize, num_hidden_layers=2)
    made = quantize(tmp_path, tmp_path / "out", effort="tuned", calibration_tokens=256, **options)
    assert all(np.isfinite(weight.floats()).all() for weight in load(made.path).decoder.weights)
    assert made.divergence.kl_divergence < 0.05
