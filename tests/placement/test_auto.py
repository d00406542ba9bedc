"""What `--device auto` does with a card that is sound, subtly wrong, broken or taken."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import skerry
from skerry import SkerryError
from skerry.api.inspection import inspect
from skerry.api.placing import devices
from skerry.api.starting.checking import checked
from skerry.api.starting.checking.trial import Trial
from skerry.backends.hybrid.exchange import Exchange
from skerry.backends.hybrid.streaming import Conveyor
from skerry.backends.starting import start
from skerry.backends.torch import devices as torch_devices
from skerry.backends.torch.executor import TorchExecutor
from skerry.backends.torch.ops import TorchOps
from skerry.layers.cache_format import with_cache_format
from skerry.planning.placement import plan_limits, plan_placement
from tests.models.running import TOKENS, assert_same_logits, load
from tests.placement.plans import FIRST, hardware, rule, shared


def test_a_plan_is_checked_once_and_then_relied_on(card, rules, tiny, monkeypatch, capsys):
    brought, bring = [], Conveyor.bring
    monkeypatch.setattr(Conveyor, "bring", lambda self, index: brought.append(index) or bring(self, index))
    for said in ("Checking cpu:1 + cpu against the CPU. This is done once.\n", ""):
        with skerry.load(card, rules=rules, threads=1) as model:
            assert model.device == "cpu:1 + cpu"
            assert_same_logits(model.logits(TOKENS[:5]), tiny("granite").logits[:5])
        assert capsys.readouterr().err == said
    assert brought == [0, 1, 2] * 3  # watched, rehearsed and repeated


@pytest.mark.parametrize(
    ("name", "kv", "context"), [("qwen4-exp", "f16", 40), ("deepseek-v3", "q4", 100), ("gpt-oss", "f16", 3)]
)
def test_sound_plans_pass(tiny, name, kv, context):
    model = load(tiny(name).folder)
    decoder = with_cache_format(model.decoder, kv)
    rules = [rule("cpu", layers=[1]), rule("cpu", threshold=10, role="expert")]
    placement = plan_placement(decoder, hardware(FIRST), rules, context=context)
    begin = partial(start, placement=placement, limits=plan_limits(placement), threads=1)
    executor, _ = checked(begin, decoder, model.checkpoint, placement, 1)
    assert executor.limits.context == context
    executor.close()


def test_the_trial_is_streamed_at_any_threshold_and_otherwise_is_a_step_that_is_replayed(tiny):
    decoder = load(tiny("granite").folder).decoder
    decoder = replace(decoder, context=8192)
    plans = shared(decoder, threshold=2000), plan_placement(decoder, hardware(FIRST))
    assert [Trial.of(plan, 9).lengths for plan in plans] == [(long, 20, 1, 1, 1, 1, 1) for long in (2001, 512)]


def never_copied(conveyor, index):
    conveyor._buffers.fill_(0x3D)
    return conveyor._layers[index]


def a_tenth_short(exchange, shape, own):
    return exchange._incoming[: shape[0]] * 0.9


def unrotated_past_a_page(executor, chunks, step_ops=TorchExecutor.step_ops):
    ops = step_ops(executor, chunks)
    ops.positions %= 64
    return ops


def head_rounded(executor, chunks, step_ops=TorchExecutor.step_ops):
    ops = step_ops(executor, chunks)
    ops.outputs = lambda x: TorchOps.outputs(ops, x).to(torch.float8_e5m2).float()
    return ops


def stale_when_replayed(executor, chunks, state=None, run=TorchExecutor.run):
    """As a graph that is not given its step's token. One that the host watches is never replayed."""
    if len(chunks[0].tokens) == 1 and not any(hasattr(block, "note") for block in watched(executor.decoder)):
        chunks = [replace(chunks[0], tokens=vars(executor).setdefault("recorded", chunks[0].tokens))]
    return run(executor, chunks, state)


def watched(decoder):
    return [getattr(block, "local", block) for block in decoder.blocks]


def broken(*_):
    raise RuntimeError("an illegal memory access")


@pytest.mark.parametrize(
    ("owner", "method", "fault", "message"),
    [
        (Exchange, "result", a_tenth_short, "block 0 in a prompt of 20 tokens differs"),
        (Conveyor, "bring", never_copied, "block 0 in a prompt of 257 tokens differs"),
        (TorchExecutor, "step_ops", unrotated_past_a_page, "block 0 in a prompt of 257 tokens differs"),
        (TorchExecutor, "step_ops", head_rounded, "the head differs"),
        (TorchExecutor, "run", stale_when_replayed, "when steps are replayed"),
        (Conveyor, "__init__", broken, "RuntimeError: an illegal memory access"),
    ],
)
def test_a_fault_sends_the_model_to_the_cpu(card, rules, tiny, monkeypatch, capsys, owner, method, fault, message):
    rules.write_text(rules.read_text() + "- match: {layers: 0-}\n  device: cpu:1\n")
    monkeypatch.setattr(owner, method, fault)
    if fault is broken:  # such an error is raised again by every later call
        monkeypatch.setattr(torch_devices, "release_memory", broken)
    with skerry.load(card, rules=rules, threads=1) as model:
        assert model.device == "cpu"
        assert_same_logits(model.logits(TOKENS[:5]), tiny("granite").logits[:5])
    assert message in capsys.readouterr().err


def test_rules_that_overfill_a_card_are_refused_as_inspect_says(card, rules):
    rules.write_text("- match: {}\n  device: cpu:1\n")
    with pytest.raises(SkerryError) as refusal:
        skerry.load(card, rules=rules, gpu_memory="1MiB")
    assert str(refusal.value) == inspect(card, rules=rules, gpu_memory="1MiB").refusal


def test_the_cpu_runs_alone_where_ram_has_no_room_for_torch(card, rules, monkeypatch, capsys):
    monkeypatch.setattr(devices, "free_memory", lambda: 1 << 30)
    with skerry.load(card, rules=rules, threads=1) as model:
        assert model.device == "cpu"
    assert "a plan for cpu:1 + cpu does not fit" in capsys.readouterr().err


def test_a_card_that_another_program_fills_is_passed_over(monkeypatch, capsys):
    def memory(device):
        if device.index == 0:
            raise torch.AcceleratorError("CUDA error: out of memory\nCUDA kernel errors might be reported later")
        return 9, 9

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for name, answer in {"is_available": True, "device_count": 2, "get_device_capability": (9, 0)}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "mem_get_info", memory)
    assert torch_devices.usable_cards() == ["cuda:1"]
    assert "Cannot use cuda:0 (CUDA error: out of memory)" in capsys.readouterr().err
    with pytest.raises(SkerryError, match="Cannot use cuda:0"):
        torch_devices.free_bytes("cuda:0")


def test_a_torch_that_cannot_start_leaves_the_cpu(tiny, monkeypatch, capsys):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "has_nvidia_driver", lambda: True)
    monkeypatch.setattr(devices, "find_spec", lambda name: True)
    monkeypatch.setattr(torch_devices, "usable_cards", broken)
    assert inspect(tiny("granite").folder).device == "cpu"
    assert "torch cannot start" in capsys.readouterr().err
