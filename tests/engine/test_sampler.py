import numpy as np
import pytest
import torch
from transformers.generation import logits_process

from skerry import SkerryError
from skerry.backends.cpu.vector import runnable
from skerry.engine import Sampler, Sampling
from skerry.engine.logprobs import logprobs

DRAWS = 6000


def expected_probabilities(logits, history, sampling):
    stages = [
        logits_process.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)),
        logits_process.TemperatureLogitsWarper(float(sampling.temperature)),
        logits_process.TopKLogitsWarper(sampling.top_k or len(logits)),
        logits_process.TopPLogitsWarper(sampling.top_p),
        logits_process.MinPLogitsWarper(sampling.min_p),
    ]
    scores = logits_process.LogitsProcessorList(stages)(torch.tensor([history]), torch.tensor(logits)[None])
    return scores[0].double().softmax(0).numpy()


def draw(logits, history, sampling, count, isa=None):
    """Repeating the last token moves the position on, and leaves the set of penalised tokens as it is."""
    sampler, tokens, drawn = Sampler(sampling, len(logits), len(history), isa), list(history), []
    for _ in range(count):
        drawn.append(sampler.choose(logits, tokens))
        tokens.append(tokens[-1])
    return drawn


@pytest.mark.parametrize("vocabulary", [5, 64, 301])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 1},
        {"top_k": 17, "temperature": 50},
        {"top_k": 10**12},
        {"top_p": 0.5},
        {"top_p": 0},
        {"min_p": 0.2},
        {"min_p": 1},
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 0.7, "temperature": 1.5, "top_k": 40, "top_p": 0.8, "min_p": 0.1},
        {"top_k": 12, "top_p": 0.7, "temperature": 2},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_of_transformers(vocabulary, settings):
    logits = np.random.default_rng(vocabulary).standard_normal(vocabulary, np.float32) * 1.5
    logits[1] = -np.inf
    logits.flags.writeable = False
    before, order = logits.copy(), np.argsort(-logits).tolist()
    history = [order[0], order[2], order[0], order[-2]]
    sampling = Sampling(seed=1, **settings)
    expected = DRAWS * expected_probabilities(logits, history, sampling)
    counts = np.bincount(draw(logits, history, sampling, DRAWS), minlength=vocabulary)
    assert not counts[expected == 0].any()
    assert counts[expected > 15].all()
    assert (np.abs(counts - expected) < 4.5 * np.sqrt(expected) + 3).all()
    np.testing.assert_array_equal(logits, before)


def test_a_large_flat_distribution_is_cut_at_the_same_token():
    logits = np.random.default_rng(0).standard_normal(49155, np.float32) * 0.1
    sampling = Sampling(top_k=20000, top_p=0.002, seed=0)
    assert set(draw(logits, [0], sampling, 600)) == set(np.flatnonzero(expected_probabilities(logits, [0], sampling)))


def test_top_k_keeps_ties_as_transformers_does():
    logits = np.array([0, 1, 0, -1, 0, -1e38], np.float32)
    assert set(draw(logits, [0], Sampling(top_k=2, seed=0), 200)) == {0, 1, 2, 4}


@pytest.mark.parametrize("isa", runnable(), ids=lambda isa: isa.name)
def test_greedy_choice_and_seeds_are_the_same_on_every_instruction_set(isa):
    logits = np.random.default_rng(0).standard_normal(1003, np.float32)
    sampling = Sampling(top_k=50, top_p=0.9, seed=3)
    assert draw(logits, [0], sampling, 50, isa) == draw(logits, [0], sampling, 50)
    logits[[70, 33, 1002]] = 9
    assert draw(logits, [0], Sampling(temperature=0), 1, isa) == [33]
    assert draw(logits, [33, 70], Sampling(temperature=0, repetition_penalty=1.1), 1, isa) == [1002]
    assert set(draw(logits, [0], Sampling(temperature=1e-300, seed=0), 50, isa)) == {33, 70, 1002}


def test_other_seeds_and_no_seed_give_other_draws():
    logits = np.zeros(1000, np.float32)
    assert len({tuple(draw(logits, [0], Sampling(seed=seed), 8)) for seed in (0, 1, 2**70, None, None)}) == 5


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(("place", "value"), [(0, np.nan), (99, np.nan), (40, np.inf), (slice(None), -np.inf)])
def test_logits_that_are_not_numbers_are_an_error(temperature, place, value):
    logits = np.ones(100, np.float32)
    logits[place] = value
    with pytest.raises(SkerryError, match="NaN or infinite"):
        draw(logits, [0], Sampling(temperature=temperature), 1)


@pytest.mark.parametrize("repetition", [1, 1.3])
def test_presence_frequency_and_bias_follow_openais_formula_over_the_answer_alone(repetition):
    rng, bias = np.random.default_rng(0), {3: -100, 69: 1.5, 0: 0.25}
    sampling = Sampling(repetition, presence_penalty=0.7, frequency_penalty=0.3, logit_bias=bias, temperature=0)
    sampler, tokens = Sampler(sampling, 70, prompt_tokens=70), list(range(0, 70, 2)) * 2
    for _ in range(200):
        logits, counts = rng.standard_normal(70, np.float32), np.bincount(tokens[70:], minlength=70)
        penalize = logits_process.RepetitionPenaltyLogitsProcessor(float(repetition))
        scores = (
            penalize(torch.tensor([tokens]), torch.tensor(logits)[None])[0].numpy() - 0.3 * counts - 0.7 * (counts > 0)
        )
        scores[list(bias)] += list(bias.values())
        tokens.append(sampler.choose(logits, tokens))
        assert tokens[-1] == scores.argmax()


@pytest.mark.parametrize("words", [2, 3, 5])
def test_a_mask_applies_before_the_cuts_and_may_have_any_length(words):
    logits, allowed = np.arange(70, dtype=np.float32) / 70, np.zeros(32 * words, bool)
    allowed[[0, 31, 32, 63]] = True
    allowed[70:] = True
    mask = np.packbits(allowed, bitorder="little").view(np.int32)[None]
    sampler = Sampler(Sampling(top_k=3, seed=0), 70, 1)
    assert {sampler.choose(logits, [0] * position, mask) for position in range(1, 100)} == {31, 32, 63}
    assert Sampler(Sampling(temperature=0), 70, 1).choose(logits, [0], mask) == 63
    with pytest.raises(SkerryError, match="allows no next token"):
        sampler.choose(logits, [0], np.zeros(words, np.int32))


@pytest.mark.parametrize(("vocabulary", "alternatives"), [(5, 20), (64, 0), (301, 1), (49155, 20)])
def test_log_probabilities_are_those_of_torch(vocabulary, alternatives):
    logits = 5 * np.random.default_rng(0).standard_normal(vocabulary, np.float32)
    logits[1], logits[-1] = -np.inf, logits.max() + 1
    expected = torch.tensor(logits).double().log_softmax(0)
    best = expected.topk(min(alternatives, vocabulary - 1))
    chosen, top = logprobs(logits, 2, alternatives)
    assert [token for token, _ in top] == best.indices.tolist()
    assert [chosen, *dict(top).values()] == pytest.approx([expected[2].item(), *best.values.tolist()], abs=1e-5)
