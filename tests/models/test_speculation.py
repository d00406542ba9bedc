"""Drafts that go wrong at every length leave no trace, in any kind of cache or state."""

import random
from unittest import mock

import pytest

import skerry
from skerry.engine.speculation.cost import StepCost
from tests.models.running import TOKENS, load

PROMPTS = [TOKENS[:50], TOKENS[60:63]]
OPTIONS = {"max_tokens": 90, "seed": 1, "logprobs": 2, "ignore_eos": True}  # these show the logits' last bits


def nearly_right(wholes):
    """A stand-in for `Lookup` that knows the answers, and misremembers one token in six."""
    rng = random.Random(0)

    class Oracle:
        def __init__(self, tokens):
            self.tokens, self.whole = tokens, next(whole for whole in wholes if whole[: len(tokens)] == tokens)

        def catch_up(self):
            pass

        def chances(self, most, least):
            return [1.0] * min(most, rng.choice([0, 1, 3, 9, 32]))

        def draft(self, count):
            return [
                token if rng.randrange(6) else rng.randrange(331) for token in self.whole[len(self.tokens) :][:count]
            ]

    return mock.patch("skerry.engine.speculation.drafter.Lookup", Oracle)


@pytest.mark.parametrize(
    ("variant", "kv"),
    [("qwen3-next", "f16"), ("qwen3-next", "q4"), ("kimi-linear", "q8"), ("qwen4-exp", "f16")],
)
def test_answers_and_cached_prefixes_keep_their_bits(tiny, variant, kv):
    with skerry.load(tiny(variant).folder, kv=kv, threads=2) as model:
        plain = [model.generate(prompt, speculate=False, reuse_prefix=False, **OPTIONS) for prompt in PROMPTS]
        wholes = [prompt + done.tokens for prompt, done in zip(PROMPTS, plain, strict=True)]
        with nearly_right(wholes), mock.patch.object(StepCost, "row", return_value=0):
            assert model.generate_batch(PROMPTS, **OPTIONS) == plain
        counts = model.statistics()
        assert 60 < counts.accepted_tokens < counts.drafted_tokens - 60
        cached, fresh = (
            model.generate(wholes[0], reuse_prefix=reuse, max_tokens=2, seed=0, logprobs=2) for reuse in (1, 0)
        )
        assert (cached, cached.cached_tokens) == (fresh, 128)


def test_each_row_brings_in_experts_until_all_are_read(tiny):
    decoder = load(tiny("qwen3-next").folder).decoder
    experts = 3 * 7 * 3 * 96 * 192 * 4
    cost = StepCost(decoder)
    assert 0.5 < (cost.weights(2) - cost.weights(1)) / (experts * 3 / 7 * 4 / 7) < 1  # less than if independent
    assert cost.weights(999) - cost.weights(1) == pytest.approx(experts * 4 / 7)
    assert cost.sequence(100) - cost.sequence(0) == 100 * 2 * 2 * 48 * 2
    pooled = StepCost(decoder, experts // 2)
    assert pooled.weights(2) / pooled.weights(1) > cost.weights(2) / cost.weights(1)
