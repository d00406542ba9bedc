"""Hybrid plans on the Triton kernels against the torch backend: streamed, shared with the CPU, and replayed."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from skerry.api.starting.checking import checked
from skerry.backends.hybrid.executor import HybridExecutor
from skerry.backends.hybrid.subsets import Subset
from skerry.backends.hybrid.workers import apply
from skerry.backends.torch.executor import TorchExecutor
from skerry.backends.triton import resident
from skerry.backends.triton.recording import Recording
from skerry.executor import Chunk
from skerry.ops import Routes, Routing
from skerry.planning.placement import Device, Split, plan_placement
from tests.gpu.comparison import (
    DEVICE,
    FLOAT16,
    MODEL,
    ON_GPU,
    Backends,
    activations,
    assert_close,
    assert_mostly_close,
    cases,
)
from tests.gpu.imitated_graphs import imitate_graphs
from tests.gpu.random_models import Sizes, random_decoder
from tests.gpu.test_models import large_tiles  # noqa: F401
from tests.models.conftest import saved_variant
from tests.models.running import LIMITS, PAGES, TOKENS, load
from tests.placement.plans import HOST, hardware, rule, shared

CARD = Device("cuda:0", "triton")


def in_turn(*lengths):
    ends = np.cumsum(lengths).tolist()
    return [
        Chunk([t % 35 for t in TOKENS[end - n : end]], end - n, PAGES, 1) for n, end in zip(lengths, ends, strict=True)
    ]


@pytest.mark.parametrize("tokens", cases([1, 5], [300]))
def test_absent_experts_add_nothing(weights, tokens):
    whole, x = weights.feedforward(("Q4_0", "Q4_0", "Q8_0"), 4, 32, 64, bias=True), activations(tokens, 64)
    some, chosen = Subset.of(whole, (3, 1)), torch.arange(2 * tokens, dtype=torch.int32, device=DEVICE).view(-1, 2) % 4
    shares, numbers = activations(tokens, 2, seed=1), torch.tensor(some.numbers, device=DEVICE)
    backends, routes = Backends(whole, some.feedforward), Routes(Routing(4, 2), chosen, shares)
    expected = backends.both(lambda ops: ops.experts(x, replace(routes, weights=shares * (chosen % 2)), whole))[1]
    for result in backends.both(lambda ops: apply(ops, x, routes, some.feedforward, numbers)):
        assert_close(result, expected, FLOAT16)


def test_decoding_is_replayed_between_hand_offs_and_prompts_are_streamed(weights, monkeypatch):
    sizes = Sizes(3, 896, 1408, 14, 2, 80, 1001, 4, 4) if ON_GPU else Sizes(3, 32, 32, 2, 1, 16, 35, 2, 2)
    decoder = random_decoder(weights, sizes, "Q4_0", "Q8_0")
    splits = {
        block.feedforward.experts: Split(kept, HOST, CARD, threshold=1, staged=True)
        for block, kept in zip(decoder.blocks, ((1,), (), (0,)), strict=True)
    }
    placement = replace(plan_placement(decoder, hardware(CARD)), splits=splits)
    reference, replays, replay = TorchExecutor(decoder, LIMITS), [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda recording: replays.append(replay(recording)))
    with closing(HybridExecutor(decoder, placement, LIMITS, 1)) as executor:
        if not ON_GPU:
            imitate_graphs(monkeypatch, executor._stages)
        for chunk in in_turn(2, 1, 1, *cases([], [40, 1, 40, 1])):
            assert_close(executor.run([chunk]), reference.run([chunk]), 3 * MODEL)  # the CPU rounds inputs to int8
    assert len(replays) == (3 if ON_GPU else 1)


def test_the_check_of_auto_passes_and_takes_in_replay(weights, monkeypatch, tmp_path):
    sizes = Sizes(4, 896, 1408, 14, 2, 80, 1001, 4, 4) if ON_GPU else Sizes(1, 32, 32, 2, 1, 16, 35, 2, 2)
    decoder, replays, replay = random_decoder(weights, sizes, "Q4_0", "Q8_0"), [], Recording.replay
    splits = {block.feedforward.experts: Split((1,), HOST, CARD, 30, staged=True) for block in decoder.blocks}
    placement = replace(plan_placement(decoder, hardware(CARD), context=200 if ON_GPU else 4), splits=splits)
    monkeypatch.setattr(Recording, "replay", lambda recording: replays.append(replay(recording)))
    monkeypatch.setattr(torch.cuda, "get_device_name", str)

    def start(model):
        executor = HybridExecutor(model, placement, LIMITS, 1)
        if not ON_GPU:
            imitate_graphs(monkeypatch, executor._stages)
        return executor, executor.memory

    checked(start, decoder, SimpleNamespace(path=tmp_path), placement, 1)[0].close()
    assert len(replays) == (9 if ON_GPU else 3)  # every single token but the first, once the host stops watching


def test_recordings_that_share_memory_are_made_on_one_stream(monkeypatch):
    if not ON_GPU:
        imitate_graphs(monkeypatch, [])
    made, graph, earlier = [], torch.cuda.graph, None
    monkeypatch.setattr(torch.cuda, "graph", lambda *given, **named: made.append(given[1:]) or graph(*given, **named))
    for _ in range(2):
        earlier = Recording(lambda ops, x: x + 1, SimpleNamespace(step=None), activations(1, 4), earlier)
    (_, first_stream), (pool, second_stream) = made
    assert pool is not None
    assert second_stream is first_stream


@pytest.mark.parametrize("variant", cases(["gpt-oss", "qwen3-next"], ["qwen2-moe", "deepseek-v3", "qwen4-exp"]))
def test_variant(tmp_path_factory, monkeypatch, variant):
    """The interpreter leaves the products to torch, which then reads the streamed bytes."""
    if not ON_GPU:
        monkeypatch.setattr(resident, "can_pack", lambda weight: False)
    tiny = saved_variant(tmp_path_factory.getbasetemp(), variant)
    decoder, lengths = load(tiny.folder).decoder, (40, 4, 1, 1, 1) if ON_GPU else (2, 1)
    ends = np.cumsum(lengths)
    with closing(HybridExecutor(decoder, shared(decoder, CARD, threshold=4 if ON_GPU else 1), LIMITS, 1)) as executor:
        steps = (Chunk(TOKENS[end - n : end], end - n, PAGES, 1) for n, end in zip(lengths, ends.tolist(), strict=True))
        logits = np.concatenate([executor.run([chunk]).copy() for chunk in steps])
    errors = np.linalg.norm(logits - tiny.logits[ends - 1], axis=1) / np.linalg.norm(logits, axis=1)
    assert np.median(errors) < 2 * MODEL


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_layers_and_experts_on_two_cards(tmp_path_factory):
    tiny, other = saved_variant(tmp_path_factory.getbasetemp(), "granite"), Device("cuda:1", "triton")
    decoder = load(tiny.folder).decoder
    rules = [rule("cuda:1", role="expert", layers=[0]), rule("cuda:1", layers=[2]), rule("cuda:0")]
    with closing(HybridExecutor(decoder, plan_placement(decoder, hardware(CARD, other), rules), LIMITS, 1)) as executor:
        logits = np.concatenate([executor.run([Chunk([TOKENS[at]], at, PAGES, 1)]).copy() for at in range(20)])
    assert_mostly_close(logits, tiny.logits[:20])
