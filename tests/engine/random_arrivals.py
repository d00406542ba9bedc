"""Callers that come, read and leave at random, for any kind of engine."""

from collections import deque

import numpy as np

from skerry.engine import Scoring
from skerry.engine.sampler import NotANumber
from tests.engine.driving import (
    alone,
    assert_every_page_is_free,
    assert_the_accounts_balance,
    read,
    step_with_an_interrupt,
    submit,
    text,
)
from tests.engine.hashing_executor import POISON

CUTS = (0, 30, 63, 64, 126, 128, 170, 200)  # on both sides of the ends of pages


class Caller:
    """Knows what its request would give alone: tokens, rows of logits, or at once an error."""

    def __init__(self, request, expected):
        self.request, self.expected = request, deque(expected)

    def take(self):
        try:
            result = self.request.take()
        except NotANumber:
            result = (NotANumber,)
        for each in result if isinstance(result, np.ndarray) else result[:1]:
            assert np.array_equal(each, self.expected.popleft())

    def read(self, engine, most):
        while self.expected and (most := most - 1) >= 0:
            engine.wait([self.request])
            self.take()
        assert self.expected or (self.request.finished and not self.request.results)


def arrive(engine, rng, logits, openings):
    opening = rng.choice(openings)[: rng.choice(CUTS)]
    prompt = opening + rng.choices(range(POISON), k=rng.choice([not opening, 1, 40]))
    seed, shares, kind = rng.getrandbits(32), rng.random() < 0.9, rng.random()
    if kind < 0.06:
        prompt.insert(rng.randint(0, len(prompt)), POISON)
        return Caller(submit(engine, prompt, 5, seed, shares), [NotANumber])
    if kind < 0.2:
        request = Scoring(prompt, shares)
        request.answered = first = rng.choice([0, rng.randrange(len(prompt))])
        engine.submit(request)
        return Caller(request, [logits(prompt[: end + 1]) for end in range(first, len(prompt))])
    room = engine.limits.context - len(prompt)
    count = room if room < 70 else rng.randint(1, 50)
    sampling = rng.choice([{}, {}, {"frequency_penalty": 0.1}])
    expected = alone(prompt, count, seed, logits, **sampling)
    openings.append(prompt + expected)
    return Caller(submit(engine, prompt, count, seed, shares, **sampling), expected)


def serve_at_random(engine, executor, rng, turns=120):
    """Every answer must be what it would be alone, and the accounts must balance throughout."""
    openings, callers = [text(rng.random(), 200)], []

    def maybe_cancel_within_a_step():
        if callers and rng.random() < 0.005:
            rng.choice(callers).request.cancel()

    for turn in range(turns):
        if turn < 0.7 * turns and rng.random() < 0.3:
            callers.append(arrive(engine, rng, executor.logits_after, openings))
        executor.before_step = maybe_cancel_within_a_step
        interrupted = step_with_an_interrupt(engine, rng.randint(1, 300) if rng.random() < 0.15 else -1)
        executor.before_step = lambda: None
        if not interrupted:
            assert_the_accounts_balance(engine)
        callers = [caller for caller in callers if caller.expected and not caller.request.cancelled]
        for caller in callers:
            while caller.request.results and rng.random() < 0.4:
                caller.take()
        if callers and rng.random() < 0.4:
            caller = rng.choice(callers)
            caller.read(engine, rng.randint(1, 20))
            if rng.random() < 0.1:
                caller.request.cancel()
    for caller in callers:
        if not caller.request.cancelled:
            caller.read(engine, engine.limits.context)
    read(engine, submit(engine, [1], 1), 1)  # which follows any step that is still in flight
    assert_every_page_is_free(engine)
