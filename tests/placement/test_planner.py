"""The planner's decisions, on tiny models whose weights count as many thousand times their size."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skerry import SkerryError
from skerry.layers.decoder import find
from skerry.layers.feedforward import RoutedExperts
from skerry.layers.rebuilding import rebuilt
from skerry.ops import Heads
from skerry.ops.attention import LatentHeads
from skerry.planning.placement import Device, Usage, plan_limits, plan_placement, stored_usage, usage_metadata
from skerry.weights import Weight
from tests.models.running import load
from tests.placement.plans import HOST, hardware, rule

GIB = 1 << 30
SCALE = 3000


@pytest.fixture(scope="module")
def decoder(tiny):
    return replace(load(tiny("qwen3-moe").folder).decoder, context=1 << 17)


def size(tree):
    return SCALE * sum(weight.nbytes for weight in find(tree, Weight))


def experts_of(decoder):
    return tuple(layer.experts for layer in find(decoder, RoutedExperts))


def plan(decoder, *cards, ram=None, rules=(), **options):
    devices = [Device(f"cuda:{index}", "triton", int(memory)) for index, memory in enumerate(cards)]
    sizes = {weight: size(weight) for weight in decoder.weights}
    machine = hardware(*devices, host=replace(HOST, memory=ram))
    return plan_placement(decoder, machine, rules, sizes=sizes, **options)


def homes(placement):
    return [stage.device.name for stage in placement.stages for _ in stage.positions]


def kept(placement):
    return [split.kept for split in placement.splits.values()]


def half(decoder):
    return size(decoder) - size(experts_of(decoder)) // 2 + GIB


def test_a_model_that_fits_one_card_takes_only_that_one(decoder):
    placement = plan(decoder, GIB, 2 * size(decoder), 2 * size(decoder))
    assert (placement.name, placement.splits, placement.step_tokens) == ("cuda:1", {}, 512)


def test_always_active_weights_and_the_cache_come_first_and_then_experts_evenly(decoder):
    placement = plan(decoder, half(decoder), ram=size(decoder))
    assert homes(placement) == ["cpu", *["cuda:0"] * 4]
    counts = list(map(len, kept(placement)))
    assert min(counts) > 0 and max(counts) - min(counts) <= 1
    card = placement.shares[0]
    assert placement.context >= 32768
    assert 0 <= card.device.memory - card.bytes_for(32768) < 1.1 * size(experts_of(decoder)[0]) / 7
    assert any("usage is unknown" in choice.reason for choice in placement.choices)


def test_the_most_used_experts_are_kept_by_the_counts_in_a_files_metadata(decoder):
    counts = np.random.default_rng(0).permutation(21).reshape(3, 7) + 1000
    counts[:, 0] += counts.sum(1).max() - counts.sum(1)  # every layer sees every token
    ((key, value),) = usage_metadata(counts).items()
    usage = stored_usage(decoder, {key: np.array(value.value, np.uint64)})
    placement = plan(decoder, half(decoder), ram=size(decoder), usage=usage)
    is_kept = np.array([np.isin(range(7), experts) for experts in kept(placement)])
    assert counts[is_kept].min() >= counts[~is_kept].max()
    assert any("most used in calibration" in choice.reason for choice in placement.choices)
    for damaged in (np.ones(20, np.uint64), -np.ones(21), "many", None):
        assert stored_usage(decoder, {key: damaged}) == Usage()


def test_prompts_are_streamed_in_long_steps_if_ram_holds_a_second_copy(decoder):
    shallow = plan(decoder, size(decoder) - size(experts_of(decoder)) // 8, ram=4 * size(decoder))
    assert shallow.step_tokens == 512  # two layers' buffers would push most of the three off the card
    copies = (rebuilt(decoder.blocks[0], lambda n: replace(n) if isinstance(n, Weight) else n) for _ in range(24))
    decoder = replace(decoder, blocks=tuple(copies))
    card = size(decoder) - size(experts_of(decoder)) // 3
    roomy, tight = (
        plan(decoder, card, ram=ram) for ram in (4 * size(decoder), size(experts_of(decoder)) // 2 + 2 * GIB)
    )
    assert roomy.step_tokens == 4096
    assert {(split.prompt_device.name, split.staged) for split in roomy.splits.values()} == {("cuda:0", True)}
    assert (tight.step_tokens, tight.pool_bytes) == (512, None)
    assert {split.prompt_device for split in tight.splits.values()} == {None}


def test_a_card_has_room_for_latent_attentions_widened_queries(tiny):
    decoder = load(tiny("deepseek-v3").folder).decoder
    many = rebuilt(decoder, lambda node: replace(node, queries=4096) if isinstance(node, Heads) else node)
    latent = find(many, LatentHeads)[0].heads
    queries_and_results = 2 * 4 * 512 * latent.queries * latent.cache.value_size
    assert (
        plan(many, 100 * GIB).shares[0].working_bytes - plan(decoder, 100 * GIB).shares[0].working_bytes
        > queries_and_results
    )


def test_layers_are_split_among_cards_and_then_left_to_the_cpu(decoder):
    assert homes(plan(decoder, *[0.7 * size(decoder)] * 2)) == ["cpu", "cuda:0", "cuda:0", "cuda:1", "cuda:1"]
    one_block = size((decoder.blocks[0].attention, decoder.head)) * 1.2 + 560 * 2**20
    assert homes(plan(decoder, one_block)) == ["cpu", "cpu", "cpu", "cuda:0", "cuda:0"]
    assert plan(decoder, 1000).name == "cpu"


def test_a_card_that_is_nearly_full_keeps_nothing_off_the_other(decoder):
    alone, beside = plan(decoder, half(decoder)), plan(decoder, half(decoder), GIB // 2)
    assert homes(beside) == homes(alone) == ["cpu", *["cuda:0"] * 4]
    assert kept(beside) == kept(alone)


def test_experts_that_ram_cannot_hold_go_to_a_pool(decoder):
    ram = 2 * GIB + size(decoder.embed) + size(experts_of(decoder)) // 2
    placement = plan(decoder, half(decoder) - size(experts_of(decoder)) // 3, ram=ram)
    assert 0 < placement.pool_bytes < placement.shares[-1].expert_bytes
    assert plan_limits(placement).context >= 8192
    assert any("pool of" in choice.reason for choice in placement.choices)


def test_a_refusal_gives_a_setting_that_fits(decoder):
    rules = [rule("cuda:0")]
    with pytest.raises(SkerryError, match=r"GiB for its weights on cuda:0 .* there is 1.00 GiB") as refusal:
        plan_limits(plan(decoder, GIB, rules=rules))
    enough = int(re.search(r"--gpu-memory (\d+)MiB", str(refusal.value))[1]) << 20
    assert plan_limits(plan(decoder, enough, rules=rules)).context >= 512
    with pytest.raises(SkerryError, match="100000 tokens") as refusal:
        plan_limits(plan(decoder, enough, rules=rules, context=100_000))
    context, enough_for_all = map(
        int, re.search(r"--context (\d+), or --gpu-memory (\d+)", str(refusal.value)).groups()
    )
    assert not plan(decoder, enough, rules=rules, context=context).refusal
    assert not plan(decoder, enough_for_all << 20, rules=rules, context=100_000).refusal


def test_rules_come_before_the_planner_and_are_named_as_the_reason(decoder):
    rules = [rule("cpu", "cpu", role="expert", layers=[1]), rule("cuda:0", role="attention"), rule("cpu", role="head")]
    placement = plan(decoder, 2 * size(decoder), rules=[*rules, rule("cpu", name="*norm*")])
    assert homes(placement) == [*["cuda:0"] * 4, "cpu"]
    assert list(placement.splits) == [experts_of(decoder)[1]]
    lines = {(choice.part, choice.layers, choice.device): choice.reason for choice in placement.choices}
    assert lines["experts", "1", "cpu"] == rules[0].origin
    assert lines["experts", "0,2", "cuda:0"] == "they fit"
    assert re.match(re.escape(rules[1].origin) + ".*despite.*norm", lines["attention", "0-2", "cuda:0"])


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ([rule("cpu", name="*q_proj*"), rule("cpu:1")], r"q_proj.weight on cpu \(the rule.* and .*k_proj.* on cpu:1"),
        ([rule("cpu", name="*down_proj*"), rule("cpu:1")], r"gate_proj.* on cpu:1.* and .*down_proj.* on cpu "),
        ([rule("cpu", "cpu:1", role="attention")], r"q_proj.* for prompts .*Give the attention one device"),
        ([rule("cpu", role="router"), rule("cpu:1")], r"gate.weight on cpu .*runs with its attention, on cpu:1"),
    ],
)
def test_what_cannot_run_is_refused_by_name(decoder, rules, message):
    with pytest.raises(SkerryError, match=message):
        plan(decoder, rules=rules)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(0, 1.5), max_size=3), st.floats(0, 3), st.integers(0, 2), st.integers(1, 3))
def test_any_plan_holds_each_byte_once_and_fits_or_is_refused(decoder, cards, ram, first, count):
    blocks = range(first, min(first + count, 3))
    placement = plan(decoder, *(card * size(decoder) for card in cards), ram=int(ram * size(decoder)), blocks=blocks)
    layers = [decoder.embed] * (not first) + [decoder.blocks[i] for i in blocks] + [decoder.head] * (blocks.stop == 3)
    assert len(homes(placement)) == len(layers)
    assert abs(sum(choice.bytes for choice in placement.choices) - size(tuple(layers))) <= 3
    if placement.refusal:
        assert "--memory" in placement.refusal  # a card is never given more than it holds
        return
    limits = plan_limits(placement)
    assert 64 * limits.pages >= limits.context > 0
    assert all(share.bytes_for(64 * limits.pages) <= share.device.memory for share in placement.shares)
