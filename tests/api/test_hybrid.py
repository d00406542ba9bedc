"""A model with recurrent state, as users call it."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import skerry
from skerry import SkerryError
from skerry.api.inspection import inspect
from skerry.api.measuring.benchmarking import Workload, benchmark
from skerry.api.placing import devices
from skerry.api.placing.footprint import host_footprint
from skerry.backends.cpu.program import Program
from tests.api.tiny_chat import greedy, save_chat_model
from tests.models.running import load
from tests.models.variants.hybrid import HYBRID
from tests.tiny import reference_logits

PROMPTS = [[token, 2 * token, 9] * (7 * token) for token in range(1, 7)]
OPTIONS = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
STATE_BYTES = 2 * 4 * (6 * 24 * 24 + 3 * 10 * 24)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    reference, _ = save_chat_model(folder, architecture="qwen3_next", **HYBRID)
    with skerry.load(folder) as model:
        alone = [model.generate(prompt, **OPTIONS) for prompt in PROMPTS]
        yield SimpleNamespace(folder=folder, reference=reference, model=model, alone=alone)


def test_answers_are_those_of_transformers_alone_and_in_a_batch(hybrid):
    assert hybrid.alone[1].tokens == greedy(hybrid.reference, PROMPTS[1], 12)
    assert hybrid.model.generate_batch(PROMPTS * 12, **OPTIONS) == hybrid.alone * 12


def test_likelihoods_that_resume_from_a_shared_prompt_are_those_of_transformers(hybrid):
    pairs = [(PROMPTS[5] + [token] * 9, [token, 3, 4]) for token in range(3)]
    for (prompt, rest), result in zip(
        pairs * 2, [*hybrid.model.likelihoods(pairs), *hybrid.model.likelihoods(pairs)], strict=True
    ):
        rows = torch.tensor(reference_logits(hybrid.reference, prompt + rest))[-4:-1].log_softmax(1)
        assert result.log_probability == pytest.approx(rows[range(3), rest].sum().item(), rel=2e-3)


def test_memory_for_one_state_is_enough_and_less_is_refused(hybrid, monkeypatch):
    facts = inspect(hybrid.folder)
    assert facts.state_bytes_per_sequence == STATE_BYTES
    footprint = host_footprint(load(hybrid.folder).decoder, facts.threads, None)
    experts = sum(group.bytes for group in facts.weights if group.role == "expert")
    packed = facts.weight_bytes + experts * (footprint.expert_growth - 1)
    assert facts.memory_bytes == pytest.approx(packed + footprint.working_bytes + STATE_BYTES, abs=1)
    monkeypatch.setattr("skerry.planning.placement.planner.pooled", lambda share, *_: share)  # as if it were dense
    needed = inspect(hybrid.folder, context=192).full_context_memory_bytes
    monkeypatch.setattr(devices, "memory_limit", lambda: needed)
    with skerry.load(hybrid.folder) as cramped:
        assert (cramped.context, cramped.state_slots) == (192, 1)
        assert cramped.generate_batch(PROMPTS, **OPTIONS) == hybrid.alone
        rounds = zip(*(cramped.stream(prompt, **OPTIONS) for prompt in PROMPTS[:2]), strict=True)
        assert [tuple(piece.token for piece in pieces) for pieces in rounds] == list(
            zip(hybrid.alone[0].tokens, hybrid.alone[1].tokens, strict=True)
        )
        with pytest.raises(SkerryError, match=r"state of 2 sequences.* room for 1"):
            benchmark(cramped, [Workload("generate", 4, batch=2)], progress=False)
    monkeypatch.setattr(devices, "memory_limit", lambda: facts.memory_bytes - 1)
    with pytest.raises(SkerryError, match="for its weights"):
        skerry.load(hybrid.folder)


def test_a_chat_reuses_the_last_turn_though_its_answer_was_rewritten(hybrid):
    model, first = hybrid.model, [{"role": "user", "content": "x" * 100}]
    longer = [*first, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
    model.chat(first, **OPTIONS)
    again = model.chat(longer, **OPTIONS)
    assert again.cached_tokens == 64
    assert again == model.chat(longer, reuse_prefix=False, **OPTIONS)


def test_a_stream_outlives_an_interrupt_that_came_after_its_state_had_changed(hybrid):
    stream, run = hybrid.model.stream(PROMPTS[0], **OPTIONS), Program.run
    tokens = [next(stream).token]

    def run_then_interrupt(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    with mock.patch.object(Program, "run", run_then_interrupt), pytest.raises(KeyboardInterrupt):
        hybrid.model.generate(PROMPTS[1], **OPTIONS)
    assert tokens + [piece.token for piece in stream] == hybrid.alone[0].tokens
    assert hybrid.model.generate(PROMPTS[1], **OPTIONS) == hybrid.alone[1]
