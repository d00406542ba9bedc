"""Speculation and shared sampling, as users meet them."""

from unittest import mock

import numpy as np
import pytest

import skerry
from skerry import SkerryError
from skerry.api.measuring.benchmarking import Workload, tokens_per_second
from skerry.text import Tokenizer
from tests.api.tiny_chat import END

LOOPING = {"max_tokens": 150, "logit_bias": {40: 100, 41: 96}, "seed": 3, "logprobs": 1}
PROMPT = [40] * 30


class Mostly:
    """Allows 40, but only 41 for every 23rd token and only the end for the 100th."""

    def __init__(self):
        self.told = []

    def mask(self):
        number = len(self.told) + 1
        allowed = END if number == 100 else 40 if number % 23 else 41
        return np.packbits(np.arange(288) == allowed, bitorder="little").view(np.int32)

    def advance(self, token):
        self.told.append(token)


@pytest.fixture(scope="module", params=[1, 2])
def threaded(request, tiny):
    with skerry.load(tiny.folder, threads=request.param) as model:
        yield model


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        (PROMPT, {"temperature": 0}),
        (PROMPT, {"temperature": 1.2, "top_p": 0.99}),
        (PROMPT, {"repetition_penalty": 1.3, "frequency_penalty": 0.1, "presence_penalty": 1}),
        (PROMPT, {"temperature": 0, "stop": "I" * 21}),
        ([40] * 490, {}),
    ],
)
def test_the_answer_is_the_same_in_fewer_steps(threaded, prompt, options):
    plain, before = threaded.generate(prompt, speculate=False, **LOOPING, **options), threaded.statistics()
    assert threaded.generate(prompt, **LOOPING, **options) == plain
    assert threaded.statistics().steps - before.steps < 0.9 * len(plain.tokens)
    assert threaded.generate_batch([prompt] * 3, **LOOPING, **options) == [plain] * 3


def test_a_constraint_is_told_only_the_answers_tokens(threaded):
    constraint, before = Mostly(), threaded.statistics()
    done = threaded.generate(PROMPT, constraint=constraint)
    assert done.tokens == [*constraint.told, END] == [*(([40] * 22 + [41]) * 5)[:99], END]
    assert threaded.statistics().accepted_tokens > before.accepted_tokens + 30


@pytest.mark.parametrize("options", [{"speculate": False}, {"backend": "torch"}])
def test_it_can_be_turned_off_and_needs_the_cpus_kernels(tiny, options):
    with skerry.load(tiny.folder, **options) as model:
        model.generate(PROMPT, **LOOPING | {"max_tokens": 9})
        assert (model.statistics().drafted_tokens, model.statistics().steps) == (0, 9)


def test_a_value_that_only_looks_like_no_is_refused(tiny, model):
    with pytest.raises(SkerryError, match="speculate must be True or False"):
        skerry.load(tiny.folder, speculate="no")
    with pytest.raises(SkerryError, match="speculate must be True or False"):
        model.generate(PROMPT, speculate="no")


def test_a_benchmark_drafts_nothing_even_from_a_model_that_loops(model):
    before = model.statistics()
    with mock.patch("skerry.engine.sampler.Sampler.choose", return_value=7):
        tokens_per_second(model, Workload("generate", 60))
    assert model.statistics().steps == before.steps + 61


def test_several_answers_share_one_tokenizing(model):
    messages, options = [{"role": "user", "content": "Hi"}], {"max_tokens": 4, "ignore_eos": True}
    with mock.patch.object(Tokenizer, "encode", autospec=True, side_effect=Tokenizer.encode) as encode:
        streams = model.streams(3, "Hi", seed=5, **options)
    with mock.patch.object(Tokenizer, "encode_shielded", return_value=[1, 2]) as encode_chat:
        chats = model.chat_streams(3, messages, seed=5, **options)
    assert encode.call_count == encode_chat.call_count == 1
    for prompt, answers in (("Hi", streams), ([1, 2], chats)):
        expected = [model.generate(prompt, seed=seed, **options).tokens for seed in (5, 6, 7)]
        assert [[piece.token for piece in answer] for answer in answers] == expected
