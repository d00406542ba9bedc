"""What a server builds on: batches, constraints, log probabilities and the experts that fired."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import skerry
from skerry import SkerryError

OPTIONS = {"max_tokens": 5, "seed": 0, "ignore_eos": True}


class Counting:
    """Allows only the id after the last, and breaks at `last`."""

    def __init__(self, first, last=None):
        self.allowed, self.last = first, last

    def mask(self):
        return np.packbits(np.arange(288) == self.allowed, bitorder="little").view(np.int32)

    def advance(self, token):
        if token == self.last:
            raise RuntimeError("broken")
        self.allowed = token + 1


def test_a_batch_runs_one_step_at_a_time_and_a_stream_fails_or_leaves_alone(model):
    constraints = [None, Counting(30), Counting(60, last=61), None]
    streams, batch = [model.stream([1, 2], constraint=each, **OPTIONS) for each in constraints], model.batch()
    results, steps = {stream: [] for stream in streams}, model.statistics().steps
    for stream in streams:
        batch.add(stream)
    assert model.statistics().waiting == 4
    while batch:
        for stream, piece in batch.step():
            results[stream].append(str(piece) if isinstance(piece, SkerryError) else piece.token)
        streams[3].close()
    plain, broken = (
        model.generate([1, 2], **OPTIONS).tokens,
        "The constraint on the answer failed: RuntimeError('broken')",
    )
    assert list(results.values()) == [plain, [30, 31, 32, 33, 34], [60, 61, broken], plain[:1]]
    assert model.statistics().steps == steps + 5 + 5


def test_a_batch_refuses_another_models_stream(tiny, model):
    with skerry.load(tiny.folder, threads=1) as other, pytest.raises(SkerryError, match="another model"):
        model.batch().add(other.stream([1]))


def test_a_constraint_that_misbehaves_fails_its_own_answer_and_no_other(model):
    expected = model.generate([1, 2], **OPTIONS).tokens
    for mask, message in (
        (lambda: [1] * 9, "32-bit words"),
        (lambda: np.ones(288, bool), "32-bit words"),
        (lambda: model.logits([5, 6]), "within one of its steps"),
    ):
        bad = model.stream([1], constraint=SimpleNamespace(mask=mask), **OPTIONS)
        bad.start()
        assert model.generate([1, 2], **OPTIONS).tokens == expected
        with pytest.raises(SkerryError, match=message):
            next(bad)


def test_log_probabilities_are_the_models_own_whatever_the_options(model, tiny):
    done = model.generate([1, 2], logprobs=3, temperature=0.5, top_k=2, logit_bias={9: 100}, **OPTIONS)
    with torch.no_grad():
        expected = tiny.reference(torch.tensor([[1, 2, *done.tokens[:-1]]])).logits[0, 1:].log_softmax(-1)
    assert done.tokens == [9] * 5
    for (chosen, top), row in zip(done.logprobs, expected, strict=True):
        assert [chosen, *dict(top).values()] == pytest.approx([row[9].item(), *row.topk(3).values.tolist()], abs=0.02)


@pytest.mark.parametrize(
    "option",
    [
        {"logit_bias": {258: 1}},
        {"logit_bias": {1: 101}},
        {"logit_bias": [1]},
        {"logprobs": 21},
        {"presence_penalty": 3},
    ],
)
def test_a_bad_option_is_refused_by_name(model, option):
    with pytest.raises(SkerryError, match=next(iter(option))):
        model.stream([1], **option)


def test_the_experts_that_fired_are_those_that_transformers_routes_to(model, tiny):
    ids, config, routed = list(range(40)), tiny.reference.config, []
    routers = [module for name, module in tiny.reference.named_modules() if name.endswith(".router")]
    hooks = [
        router.register_forward_hook(
            lambda _, __, output: routed.append(output[0].topk(config.num_experts_per_tok).indices)
        )
        for router in routers
    ]
    with torch.no_grad():
        tiny.reference(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    model.generate(ids, max_tokens=1)
    expected = [np.bincount(chosen.ravel(), minlength=config.num_local_experts).tolist() for chosen in routed]
    assert [counts.tolist() for counts in model.fired_experts()] == expected != []
