from unittest import mock

import pytest
import torch

import skerry
from skerry import SkerryError
from skerry.api.inspection import inspect
from skerry.api.measuring.benchmarking import Workload, benchmark, tokens_per_second
from skerry.api.measuring.evaluation import evaluate
from skerry.backends.cpu.ceilings import Ceilings
from skerry.backends.cpu.executor import CpuExecutor
from tests.api.tiny_chat import save_chat_model
from tests.tiny import reference_logits

TEXT = "Un café, s'il vous plaît.\nThe quick brown fox jumps over the lazy dog.\n" * 5


def test_evaluation_matches_torch_on_a_file_as_windows_saves_it(tiny, model, tmp_path):
    other, _ = save_chat_model(tmp_path / "other", seed=1)
    (tmp_path / "text").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    windows = torch.tensor(tiny.tokenizer.encode(TEXT)[:350]).split(200)
    ours, theirs = (
        torch.cat([torch.tensor(reference_logits(m, w.tolist()))[:-1] for w in windows]).log_softmax(1)
        for m in (tiny.reference, other)
    )
    targets = torch.cat([window[1:] for window in windows])
    with skerry.load(tmp_path / "other") as reference:
        result = evaluate(model, tmp_path / "text", reference, window=200, max_tokens=350)
    functional = torch.nn.functional
    assert result.tokens == len(targets)
    assert result.perplexity == pytest.approx(functional.nll_loss(ours, targets).exp().item(), 1e-3)
    assert result.reference_perplexity == pytest.approx(functional.nll_loss(theirs, targets).exp().item(), 1e-3)
    divergence = functional.kl_div(ours, theirs, reduction="batchmean", log_target=True).item()
    assert result.kl_divergence == pytest.approx(divergence, 1e-3)
    assert result.top1_agreement == pytest.approx((ours.argmax(1) == theirs.argmax(1)).float().mean().item())
    same = evaluate(model, tmp_path / "text", model)
    assert (same.kl_divergence, same.top1_agreement) == (0, 1)


@pytest.mark.parametrize(("content", "message"), [(b"", "too short"), (b"a", "too short"), (b"caf\xe9!", "UTF-8")])
def test_unusable_text_is_refused(model, tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(SkerryError, match=message):
        evaluate(model, tmp_path / "text")


def test_another_vocabulary_is_refused(model, tmp_path):
    save_chat_model(tmp_path, vocab_size=300)
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    with skerry.load(tmp_path, backend="torch") as other, pytest.raises(SkerryError, match=r"258 .* 300"):
        evaluate(model, tmp_path / "text", other)


@pytest.mark.parametrize(
    ("workload", "steps"),
    [
        (Workload("prompt", 100), [[100]]),
        (Workload("generate", 9, depth=70), [[1]] * 9),
        (Workload("generate", 9, depth=70, batch=7), [[1] * 7] * 9),
    ],
)
def test_a_timing_covers_exactly_its_workload_every_time(model, workload, steps):
    with mock.patch.object(CpuExecutor, "run", autospec=True, side_effect=CpuExecutor.run) as run:
        for _ in range(2):
            with mock.patch("time.perf_counter", lambda: run.call_count):  # a clock that ticks once a step
                assert tokens_per_second(model, workload) == sum(steps[0])
            assert [
                [len(chunk.tokens) for chunk in call.args[1]] for call in run.call_args_list[-len(steps) :]
            ] == steps


def test_a_profile_counts_the_work_that_the_configuration_implies(model, tiny):
    workloads = [Workload("generate", 4, depth=70), Workload("prompt", 100)]
    with mock.patch("skerry.api.measuring.benchmarking.measure_ceilings", return_value=Ceilings(1e9, 1e12, 1e9)):
        decoding, prompt = (each.profile for each in benchmark(model, workloads, 1, False, profile=True).timings)
    assert (decoding.steps, prompt.steps) == (4, 1)
    assert prompt.barriers_per_token == prompt.barriers_per_step / 100 > decoding.barriers_per_step / 100 > 0
    operations = {operation.name: operation for operation in decoding.operations}
    products = [operations[name].multiply_adds for name in ("products", "router", "experts", "head")]
    assert sum(products) == inspect(tiny.folder).active_parameters - 7 * 192  # the norms
    expert = 3 * 192 * 160
    assert operations["experts"].multiply_adds == 3 * 3 * expert
    assert operations["experts"].bytes == pytest.approx(3 * 3 * 4 * expert, rel=0.25)  # panels are padded
    assert operations["experts"].limit_seconds == pytest.approx(operations["experts"].bytes / 1e9)
    assert operations["attention"].multiply_adds == 3 * 2 * 192 * (71 + 72 + 73 + 74) / 4
    experts = next(operation for operation in prompt.operations if operation.name == "experts")
    rows = 100 + 100 + 1  # the last layer's experts run only for the token that gets logits
    assert experts.limit_seconds == pytest.approx(rows * 3 * expert / 1e9)
    assert all(operation.seconds > 0 for operation in decoding.operations)
    assert 0 < decoding.serial_share < 1


def test_only_the_cpus_kernels_can_be_profiled(tiny):
    with skerry.load(tiny.folder, backend="torch") as other, pytest.raises(SkerryError, match="--profile"):
        benchmark(other, [Workload("prompt", 8)], profile=True)


def test_a_workload_that_does_not_fit_is_refused(model):
    with pytest.raises(SkerryError, match=r"context of 513 .* 512"):
        benchmark(model, [Workload("prompt", 512)])
