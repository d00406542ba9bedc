"""Devices as `skerry.load` and the command line take them."""

import numpy as np
import pytest
import torch

import skerry
from skerry import SkerryError
from skerry.api.inspection import inspect
from tests.models.running import TOKENS
from tests.processes import modules_after

GREEDY = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}


def test_a_capped_device_holds_the_experts_that_an_earlier_run_used_most(card, rules):
    options = {"device": "cpu:1", "threads": 1, "context": 128}
    with skerry.load(card, **options) as whole:
        expected, share = whole.generate(TOKENS[:9], **GREEDY), whole.placement.shares[0]
    with skerry.load(card, threads=1, device="cpu") as native:
        native.logits(TOKENS[:40])
        used = native.fired_experts()
    with skerry.load(card, rules=rules, **options) as first:
        first.logits(TOKENS[:40])
    with skerry.load(card, gpu_memory=share.bytes_for(128) - share.expert_bytes // 3, **options) as second:
        assert second.device == "cpu:1 + cpu"
        assert any("earlier runs" in choice.reason for choice in second.placement.choices)
        for counts, split in zip(used, second.placement.splits.values(), strict=True):
            assert counts[list(split.kept)].min() >= np.delete(counts, split.kept).max()
        assert second.generate(TOKENS[:9], **GREEDY) == expected


def test_the_prefix_cache_of_a_hybrid_plan_outlives_it(tiny, tmp_path):
    (tmp_path / "rules.yaml").write_text(
        "- match: {layers: 1}\n  device: cpu\n- match: {role: expert}\n  device: cpu\n"
    )
    options = {"rules": tmp_path / "rules.yaml", "device": "npu", "map_device": {"npu": "cpu:1"}, "threads": 1}
    answers = []
    for _ in range(2):
        with skerry.load(tiny("qwen3-next").folder, persist_cache="64MiB", **options) as model:
            answers.append(model.generate(TOKENS[:70], **GREEDY))
    assert [answer.cached_tokens for answer in answers] == [0, 64]
    assert answers[0].tokens == answers[1].tokens


def test_auto_leaves_a_card_alone_under_a_small_memory_limit(card):
    assert [inspect(card, memory=memory).device for memory in ("1GiB", "4GiB")] == ["cpu", "cpu:1"]


@pytest.mark.parametrize("name", ["npu", "xpu:1", "mps:7", "cuda:99", "cpu:1,cuda:99"])
def test_an_absent_device_is_named_with_a_remedy(name):
    with pytest.raises(SkerryError, match=rf"Device {name.split(',')[-1]}.* is absent.*--map-device"):
        skerry.load("./absent.gguf", device=name)


def test_a_device_that_only_a_rule_names_must_be_there_too(tiny, tmp_path):
    (tmp_path / "rules.yaml").write_text("- match: {role: expert}\n  prefill_device: npu\n")
    with pytest.raises(SkerryError, match=r"npu:0 is absent.* rules.yaml:1 puts there .*npu=cpu, or check"):
        skerry.load(tiny("granite").folder, rules=tmp_path / "rules.yaml")


def test_without_a_card_auto_imports_no_torch(tiny):
    program = "import skerry; skerry.load(sys.argv[1], threads=1).logits([1])"
    assert "torch" not in modules_after(program, tiny("granite").folder, env={"CUDA_VISIBLE_DEVICES": -1})


def test_a_card_with_no_room_is_not_left_in_silence(tiny, capsys):
    with skerry.load(tiny("granite").folder, device="cpu:1", gpu_memory="1MiB", threads=1) as model:
        assert model.device == "cpu"
    assert "no part of the model fits on cpu:1" in capsys.readouterr().err


def test_ram_that_cannot_be_pinned_is_refused_with_a_rule_that_works(tiny, rules, monkeypatch):
    def empty(*shape, empty=torch.empty, **options):
        if "pin_memory" in options and options.get("dtype") == torch.uint8:
            raise torch.AcceleratorError("CUDA error: out of memory")
        return empty(*shape, **options)

    monkeypatch.setattr(torch, "empty", empty)
    with pytest.raises(SkerryError, match="Cannot pin") as refusal:
        skerry.load(tiny("granite").folder, device="cpu:1", rules=rules, threads=1)
    rules.write_text(rules.read_text() + str(refusal.value).split("`")[1])
    with skerry.load(tiny("granite").folder, device="cpu:1", rules=rules, threads=1) as model:
        assert model.device == "cpu:1 + cpu"
