"""Plans over several devices against transformers. The torch backend on the CPU stands in for a GPU."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from skerry.backends.cpu.feedforwards import CpuFeedforwards
from skerry.backends.starting import start
from skerry.executor import Chunk
from skerry.layers.decoder import find
from skerry.layers.feedforward import RoutedExperts
from skerry.planning.placement import plan_placement
from tests.layouts.make_fixtures import FIXTURES
from tests.models.running import LIMITS, PAGES, TOKENS, assert_same_logits, load
from tests.placement.plans import FIRST, HOST, SECOND, hardware, rule, shared

# A long prompt, which is streamed; a short one; then decoding.
CHUNKS = [
    Chunk(TOKENS[start:stop], start, PAGES, stop - start) for start, stop in ((0, 66), (66, 70), (70, 71), (71, 72))
]


@pytest.fixture(scope="module")
def variant(tiny):
    return lambda name: (load(tiny(name).folder).decoder, tiny(name).logits[:72])


def logits(decoder, placement, chunks=CHUNKS):
    with closing(start(decoder, placement, LIMITS, 1)[0]) as executor:
        return np.concatenate([executor.run([chunk]).copy() for chunk in chunks])


@pytest.mark.parametrize("name", ["granite", "qwen2-moe", "gpt-oss", "deepseek-v3", "qwen3-next", "qwen4-exp"])
def test_experts_shared_between_a_device_and_the_cpu(variant, name, monkeypatch):
    decoder, expected = variant(name)
    placement = shared(decoder)
    steps, run = set(), CpuFeedforwards.run
    monkeypatch.setattr(CpuFeedforwards, "run", lambda *arguments: steps.add(len(arguments[2])) or run(*arguments))
    assert_same_logits(logits(decoder, placement), expected)
    assert steps == {4, 1}


PLANS = {
    "layers on two devices and the CPU": ([rule("cpu:1", layers=[0]), rule("cpu", layers=[1]), rule("cpu:2")], 4),
    "both ends on the CPU": ([rule("cpu", role="embedding"), rule("cpu", role="head"), rule("cpu:1")], 3),
    "only the head on a device": ([rule("cpu:1", role="head"), rule("cpu")], 2),
    "only attention on a device": ([rule("cpu:1", role="attention"), rule("cpu")], 3),
    "only feedforwards on a device": ([rule("cpu:1", role=role) for role in ("expert", "mlp", "shared_expert")], 1),
    "experts on another device": ([rule("cpu:2", role="expert"), rule("cpu:1")], 1),
    "experts streamed past their block": ([rule("cpu", "cpu:2", 10, role="expert"), rule("cpu:1")], 1),
    "experts streamed from a block on the CPU": ([rule("cpu", "cpu:1", 10, role="expert")], 1),
    "prompts on the CPU": ([rule("cpu:1", "cpu", 10, role="expert"), rule("cpu:1")], 1),
    "every feedforward streamed": ([rule("cpu:1", role="attention"), rule("cpu", "cpu:1", 10, regex="mlp.*_proj")], 3),
}  # fmt: skip


@pytest.mark.parametrize(("rules", "stages"), PLANS.values(), ids=PLANS)
def test_what_rules_can_state(variant, rules, stages):
    decoder, expected = variant("deepseek-v3")
    placement = plan_placement(decoder, hardware(), rules)
    assert len(placement.stages) == stages
    assert len(placement.devices) > 1
    assert_same_logits(logits(decoder, placement), expected)


def test_experts_from_the_file_for_both_the_pool_and_streaming(variant):
    decoder, expected = variant("granite")
    rules = [rule("cpu", layers=[0]), rule("cpu", "cpu:1", 10, role="expert"), rule("cpu:1")]
    host = plan_placement(decoder, hardware(), [rule("cpu", role="expert"), *rules[::2]]).shares[-1]
    small = replace(HOST, memory=host.bytes_for(decoder.context) - host.expert_bytes * 2 // 3)
    placement = plan_placement(decoder, hardware(host=small), rules)
    assert placement.pool_bytes < host.expert_bytes // 2
    assert not (placement.refusal or any(split.staged for split in placement.splits.values()))
    assert_same_logits(logits(decoder, placement), expected)


@pytest.mark.parametrize("fixture", ["gptq_moe_ordered", "ct_w8a8_static_moe", "auto_round_mixed_experts", "mxfp4"])
def test_each_expert_keeps_its_own_format(fixture):
    decoder = load(FIXTURES / fixture).decoder
    host = replace(HOST, backend="torch")
    chunks = [Chunk(range(3, 20), 0, PAGES, 17), Chunk([5], 17, PAGES, 1)]
    placement = shared(decoder, host=host)
    whole = plan_placement(decoder, hardware(host=host))
    assert_same_logits(logits(decoder, placement, chunks), logits(decoder, whole, chunks))


def test_ranges_of_blocks_pass_their_state_on(variant):
    decoder, expected = variant("qwen4-exp")
    rules, state = [rule("cpu", role="expert")], None
    for blocks in (range(1), range(1, len(decoder.blocks))):
        placement = plan_placement(decoder, hardware(FIRST), rules, blocks=blocks)
        with closing(start(decoder, placement, LIMITS, 1)[0]) as executor:
            state = executor.run(CHUNKS[:1], state).copy()
    assert_same_logits(state, expected[:66])


def test_pages_and_slots_of_all_stages_can_be_moved(variant):
    decoder, expected = variant("qwen3-next")
    rules = [rule("cpu:1", layers=[0]), rule("cpu", layers=[1]), rule("cpu:2")]
    placement = plan_placement(decoder, hardware(FIRST, SECOND), rules)
    (first, source), (second, target) = (start(decoder, placement, LIMITS, 1) for _ in range(2))
    with closing(first), closing(second):
        first.run([Chunk(TOKENS[:64], 0, [3], 0, 1)])
        target.write_page(7, source.read_page(3))
        target.write_slot(2, source.read_slot(1), 64)
        assert_same_logits(second.run([Chunk(TOKENS[64:72], 64, [7, 0], 8, 2)]), expected[64:])


def test_the_cpu_computes_long_steps_in_parts_and_keeps_one_tokens_nan_from_the_others(variant):
    decoder, _ = variant("granite")
    layer, rng = find(decoder, RoutedExperts)[0], np.random.default_rng(0)
    x = rng.standard_normal((600, decoder.state_width), np.float32)
    choices, weights = rng.integers(-3, 7, (600, 3), np.int32), rng.random((600, 3), np.float32)
    x[0], choices[0], choices[1], choices[2] = np.nan, 1, -1, (-1, 2, -1)
    gate, up, down = (each.weight.floats() for each in (layer.experts.gate, layer.experts.up, layer.experts.down))
    gates, ups = (np.einsum("eic,tc->tei", matrix, x) for matrix in (gate, up))
    each = np.einsum("eci,tei->tec", down, gates / (1 + np.exp(-gates)) * ups)
    expected = np.einsum("ta,tac->tc", weights * (choices >= 0), np.take_along_axis(each, choices[..., None], 1))
    with closing(CpuFeedforwards({layer.experts: 3}, 2)) as cpu:
        cpu.run(layer.experts, x, (choices, weights), out := np.full_like(x, np.nan))
    np.testing.assert_allclose(out[1:], expected[1:], atol=1e-3)
