import shutil
import weakref

import gguf
import numpy as np
import pytest

import skerry
from skerry import SkerryError
from skerry.quantization import pipeline, tuning, work
from skerry.quantization.calibration import gathering, knowledge, probes, smoothing, statistics
from skerry.quantization.method import EFFORTS
from skerry.quantization.rounding import stage
from tests.calibration.support import divergence, quantize, spy
from tests.damage import rot
from tests.processes import python
from tests.quantization.importance_files import write_gguf
from tests.quantization.models import copy_with_value, tensors_in


def test_each_effort_diverges_less_than_the_last_and_says_how_much(structured, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "STEPS", 4)
    folder, reference = structured
    made = [quantize(folder, tmp_path / each, scheme="W2A16_G32", effort=each) for each in EFFORTS]
    fast, calibrated, tuned = (divergence(reference, each.path) for each in made)
    assert tuned <= calibrated < 0.6 * fast
    assert made[1].divergence.kl_divergence == pytest.approx(calibrated, rel=0.3)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["calibrated", "fast", "tuned"]


def test_tuning_mends_scales_that_are_too_small(structured, tmp_path, monkeypatch):
    (folder, reference), round_matrix = structured, stage.round_matrix
    monkeypatch.setattr(stage, "round_matrix", lambda values, *rest: round_matrix(values * 0.8, *rest))
    monkeypatch.setattr(tuning, "STEPS", 4)
    made = [quantize(folder, tmp_path / each, scheme="W4A16_G32", effort=each) for each in EFFORTS[1:]]
    calibrated, tuned = (divergence(reference, each.path) for each in made)
    assert tuned < 0.3 * calibrated
    assert made[1].divergence.kl_divergence < 0.3 * made[0].divergence.kl_divergence


def test_tuning_that_raises_the_whole_models_divergence_is_dropped(structured, tmp_path, monkeypatch, caplog):
    def spoil(decoder, start, learnt, judged, keep, *rest):
        weight = next(weight for weight in start if weight.gguf_name == "blk.0.attn_v.weight")
        return start | {weight: keep(weight, start[weight].parts[0].rows(0, weight.shape[0])[::-1])}

    monkeypatch.setattr(tuning, "tune", spoil)
    made = [quantize(structured[0], tmp_path / each, scheme="Q4_0", effort=each) for each in EFFORTS[1:]]
    assert tensors_in(made[0].path) == tensors_in(made[1].path)
    assert made[0].divergence == made[1].divergence
    assert "Tuning did not lower" in caplog.text


def test_the_text_of_the_closing_figure_has_no_say_in_keeping_the_tuning(structured, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "tune", lambda decoder, start, *rest: start)
    measured = spy(monkeypatch, pipeline, "measure")
    made = quantize(structured[0], tmp_path / "out", scheme="Q4_0", effort="tuned")
    (_, compared, judged, *_), (_, closing, held_out, *_) = measured
    assert (len(compared), len(closing), made.divergence.tokens) == (2, 1, sum(map(len, held_out)))
    assert not any(sequence in judged for sequence in held_out)


def test_a_gguf_file_records_how_much_each_expert_was_used(structured, tmp_path):
    path = quantize(structured[0], tmp_path / "out.gguf", scheme="Q8_0").path
    usage = gguf.GGUFReader(path).fields["skerry.expert_counts"].contents()
    assert np.reshape(usage, (2, 7)).sum(1).tolist() == [3 * (2048 + 32)] * 2


@pytest.mark.parametrize("variant", ["deepseek-v3", "gpt-oss", "qwen3.5", "kimi-linear", "qwen4-exp"])
def test_every_kind_of_layer_is_calibrated_and_written_as_it_was_measured(tiny, tmp_path, variant):
    model = tiny(variant)
    fast, calibrated = (
        quantize(model.folder, tmp_path / each, scheme="Q4_0", effort=each) for each in ("fast", "calibrated")
    )
    measured = divergence(model.reference, calibrated.path)
    assert measured < divergence(model.reference, fast.path)
    assert calibrated.divergence.kl_divergence == pytest.approx(measured, rel=0.35)
    mixed = quantize(model.folder, tmp_path / "mixed", size=int(1.1 * calibrated.size))
    assert divergence(model.reference, mixed.path) < measured


@pytest.mark.parametrize("scheme", ["W4A16_G32", "W8A8", "W8A8_STATIC"])
def test_calibration_improves_the_folder_formats(structured, tmp_path, scheme):
    folder, reference = structured
    fast = quantize(folder, tmp_path / "fast", scheme=scheme.removesuffix("_STATIC"), effort="fast")
    calibrated = quantize(folder, tmp_path / "calibrated", scheme=scheme)
    allowed = 4 if "STATIC" in scheme else 0.8  # one scale for all tokens is coarser than one for each
    assert divergence(reference, calibrated.path) < allowed * divergence(reference, fast.path)


def test_static_scales_gain_by_stronger_smoothing(structured, tmp_path, monkeypatch):
    strong = quantize(structured[0], tmp_path / "strong", scheme="W8A8_STATIC")
    monkeypatch.setattr(smoothing, "_STATIC_STRENGTH", smoothing._STRENGTH)
    usual = quantize(structured[0], tmp_path / "usual", scheme="W8A8_STATIC")
    assert divergence(structured[1], strong.path) < divergence(structured[1], usual.path)


def test_an_importance_matrix_decides_which_columns_are_kept_best(structured, tmp_path):
    name, errors = "blk.0.attn_q.weight", []
    original = structured[1].model.layers[0].self_attn.q_proj.weight.detach().numpy()
    for favoured in (0, 1):
        entry = [np.where(np.arange(192) % 16 == favoured, 1e4, 1)], [1]
        matrix = write_gguf(tmp_path / "matrix", dict.fromkeys((name, "blk.1.attn_q.weight"), entry))
        path = quantize(structured[0], tmp_path / f"{favoured}.gguf", scheme="Q4_0", calibration=matrix).path
        tensor = next(tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == name)
        values = gguf.dequantize(tensor.data, tensor.tensor_type).reshape(4, 24, 2, 192).swapaxes(1, 2)
        errors.append(np.square(values.reshape(192, 192) - original).reshape(-1, 16).mean(0))
    assert errors[0][0] < 0.5 * errors[1][0]
    assert errors[1][1] < 0.5 * errors[0][1]


@pytest.fixture
def own_copy(structured, tmp_path):
    """Its statistics are its own too."""
    return shutil.copytree(structured[0], tmp_path / "source" / "model")


def test_interrupted_runs_resume_and_give_the_bytes_of_any_other_number_of_threads(own_copy, tmp_path, monkeypatch):
    out, other = tmp_path / "out.gguf", shutil.copytree(own_copy, tmp_path / "source" / "other" / "model")
    whole = quantize(other, tmp_path / "source" / "whole.gguf", bits=5.5, threads=1).path.read_bytes()
    stages = spy(monkeypatch, gathering, "MomentSums", fail_at=3)
    probed = spy(monkeypatch, probes._Probes, "advance", fail_at=3)
    kept = spy(monkeypatch, work.Work, "keep", fail_at=10, error=OSError(28, "No space left on device"))
    for stop in (*map(pytest.raises, [KeyboardInterrupt] * 2), pytest.raises(SkerryError, match="No space left")):
        with stop:
            quantize(own_copy, out, bits=5.5)
        assert not out.exists()
    quantize(own_copy, out, bits=5.5, threads=3)
    assert (len(stages), len(probed), len(kept)) == (4 + 1, 3 + 1, 15 + 1)  # each once, and the one that failed
    assert out.read_bytes() == whole
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.gguf", "source"]


def test_a_rounded_layer_that_was_damaged_while_it_waited_is_rounded_again(structured, tmp_path, monkeypatch):
    whole = quantize(structured[0], tmp_path / "whole.gguf", scheme="Q4_0").path.read_bytes()
    kept = spy(monkeypatch, work.Work, "keep", fail_at=4)
    with pytest.raises(KeyboardInterrupt):
        quantize(structured[0], tmp_path / "out.gguf", scheme="Q4_0")
    rot(next(tmp_path.glob("*.unfinished/*/*")))
    assert quantize(structured[0], tmp_path / "out.gguf", scheme="Q4_0").path.read_bytes() == whole
    assert len(kept) == 15 + 2  # each once, the one that failed, and the damaged one


KILLED = """
import os, sys, skerry
from skerry.checkpoints import gguf_writer
write = gguf_writer._write_tensor
gguf_writer._write_tensor = lambda file, tensor: os._exit(9) if "blk.1" in tensor.name else write(file, tensor)
skerry.quantize(*sys.argv[1:], scheme="Q4_0", calibration_tokens=256, threads=1)
"""


def test_a_killed_run_leaves_no_output_and_the_next_only_writes(own_copy, tmp_path, monkeypatch):
    out = tmp_path / "out.gguf"
    assert python("-c", KILLED, own_copy, out, check=False).returncode == 9
    assert not out.exists()
    stages, kept = spy(monkeypatch, gathering, "MomentSums"), spy(monkeypatch, work.Work, "keep")
    quantize(own_copy, out, scheme="Q4_0", calibration_tokens=256)
    assert (stages, kept, sorted(path.name for path in tmp_path.iterdir())) == ([], [], ["out.gguf", "source"])
    again = quantize(own_copy, tmp_path / "again", scheme="Q4_0", calibration_tokens=256)
    assert out.read_bytes() == again.path.read_bytes()


def test_statistics_serve_a_second_size_but_never_once_stale_or_damaged(own_copy, tmp_path, monkeypatch):
    stages, found = spy(monkeypatch, gathering, "MomentSums"), spy(monkeypatch, pipeline, "Knowledge")

    def calibrates(**options):
        stages.clear()
        made = quantize(own_copy, tmp_path / "out", force=True, calibration_tokens=512, **{"scheme": "Q4_0"} | options)
        return bool(stages), made.path.read_bytes()

    _, first = calibrates()
    assert not calibrates(scheme="Q8_0")[0]
    path = found[-1][0].folder / "moments-1.npz"
    path.write_bytes(path.read_bytes()[:9000] + b"damaged" + path.read_bytes()[9007:])
    assert calibrates() == (True, first)
    path.unlink()
    assert calibrates() == (True, first)
    with np.load(path) as arrays:
        halved = {name: array[::2] if name.endswith("roots") else array for name, array in arrays.items()}
    np.savez(path, **halved)
    assert calibrates() == (True, first)
    (own_copy / "model.safetensors").touch()
    assert calibrates() == (True, first)
    again, other = calibrates(seed=1)
    assert again
    assert other != first
    assert len([each for each in path.parents[1].iterdir() if each.is_dir()]) == 1


def test_statistics_are_read_once_and_damage_that_shows_in_use_is_mended_next(own_copy, tmp_path, monkeypatch):
    checked, found = spy(monkeypatch, statistics, "is_intact"), spy(monkeypatch, pipeline, "Knowledge")

    def run():
        return quantize(own_copy, tmp_path / "out", force=True, calibration_tokens=256, scheme="Q4_0").path.read_bytes()

    first = run()
    assert (run(), checked) == (first, [])
    rot(found[0][0].folder / "moments-1.npz")
    with pytest.raises(SkerryError, match=r"moments-1\.npz is damaged\. Run the same command again"):
        run()
    assert run() == first


def test_brief_runs_leave_the_full_statistics(own_copy, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "_BRIEF_TOKENS", 256)
    matrix = write_gguf(tmp_path / "matrix", {"blk.1.attn_q.weight": ([np.full(192, 2)], [1])})
    stages, counts = spy(monkeypatch, gathering, "MomentSums"), []
    for options in ({"scheme": "Q4_0"}, {"bits": 6, "effort": "fast"}, {"calibration": matrix}, {"scheme": "Q8_0"}):
        quantize(own_copy, tmp_path / "out", force=True, calibration_tokens=512, **options)
        counts.append(len(stages))
    assert counts == [4, 8, 8, 8]


def test_only_a_size_probes_every_weight_and_no_output_depends_on_the_runs_before(own_copy, tmp_path, monkeypatch):
    probed, stages = spy(monkeypatch, probes, "probe_format"), spy(monkeypatch, gathering, "MomentSums")

    def run(**options):
        probed.clear()
        made = quantize(own_copy, tmp_path / "out", force=True, calibration_tokens=256, **options)
        return [weight.gguf_name for (weight,) in probed], made.path.read_bytes()

    names, named = run(scheme="Q4_0")
    assert names == ["token_embd.weight"] * 2  # which is the head too
    assert len(run(bits=6)[0]) == 2 + 2 * 7
    assert run(scheme="Q4_0") == ([], named)
    assert len(stages) == 4


def test_experts_take_turns_where_memory_holds_only_one_metric(structured, tmp_path, monkeypatch):
    metric, alive, counts = knowledge.Matrices.metric, weakref.WeakSet(), []

    def counting(self, weight, matrix):
        made = metric(self, weight, matrix)
        if weight.role == "expert":
            alive.add(made)
            counts.append(len(alive))
        return made

    monkeypatch.setattr(knowledge.Matrices, "metric", counting)
    monkeypatch.setattr(stage, "free_memory", lambda: 0)
    quantize(structured[0], tmp_path / "out", scheme="Q4_0", threads=4)
    assert set(counts) == {1}


def test_statistics_that_are_deleted_during_a_run_are_named_and_made_again(own_copy, tmp_path, monkeypatch):
    begin = pipeline.work_beside
    found = spy(monkeypatch, pipeline, "Knowledge")
    with monkeypatch.context() as patch, pytest.raises(SkerryError, match=r"moments-\d\.npz was deleted"):
        patch.setattr(pipeline, "work_beside", lambda *given: shutil.rmtree(found[0][0].folder) or begin(*given))
        quantize(own_copy, tmp_path / "out.gguf", scheme="Q4_0", calibration_tokens=512)
    assert quantize(own_copy, tmp_path / "out.gguf", scheme="Q4_0", calibration_tokens=512).path.exists()


@pytest.mark.parametrize("name", ["self_attn.o_proj", "post_attention_layernorm"])
def test_nan_is_refused_by_the_tensors_name(structured, tmp_path, name):
    tensor = f"model.layers.1.{name}.weight"
    damaged = copy_with_value(structured[0], tmp_path / "damaged", tensor, np.nan)
    with pytest.raises(SkerryError, match=f"tensor {tensor} .*holds NaN"):
        quantize(damaged, tmp_path / "out.gguf", calibration_tokens=256)
    assert [path.name for path in tmp_path.iterdir()] == ["damaged"]


def test_disk_space_is_checked_before_calibrating(own_copy, tmp_path, monkeypatch):
    stages, usage = spy(monkeypatch, gathering, "MomentSums"), shutil.disk_usage(tmp_path)
    for free, message in (
        (10**6, "Not enough disk space for .*out.gguf"),
        (3 * 10**6, r"MiB of statistics .* 2\.9 MiB is free"),
    ):
        monkeypatch.setattr(shutil, "disk_usage", lambda path, free=free: usage._replace(free=free))
        with pytest.raises(SkerryError, match=message):
            quantize(own_copy, tmp_path / "out.gguf", scheme="Q4_0")
    assert not stages


def test_a_failed_run_leaves_the_earlier_output(structured, tmp_path, monkeypatch):
    (out := tmp_path / "out.gguf").write_text("earlier")
    with pytest.raises(SkerryError, match="already exists"):
        skerry.quantize(structured[0], out)
    spy(monkeypatch, pipeline, "measure", fail_at=1)
    with pytest.raises(KeyboardInterrupt):
        quantize(structured[0], out, scheme="Q4_0", force=True)
    assert out.read_text() == "earlier"
