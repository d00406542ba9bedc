"""Several steps in flight, on an executor that shows any slip in pages or slots. No Ray is needed for that."""

import random
import sys
from collections import deque
from dataclasses import replace

import numpy as np
import pytest

from skerry import SkerryError
from skerry.cache.folder import CacheFolder
from skerry.cluster.cache import Errands, RemoteCache, StageCache
from skerry.engine import Scoring
from skerry.engine.pipelining import PipelinedEngine, Unavailable
from skerry.executor import Limits
from tests.engine.driving import alone, assert_every_page_is_free, copying, cost, read, submit, text
from tests.engine.hashing_executor import POISON, VOCABULARY, HashingExecutor, logits_after
from tests.engine.random_arrivals import serve_at_random


class LateLine:
    """Runs nothing until its answer is asked for, and even then keeps the caller waiting once."""

    takes_drafts = True

    def __init__(self, limits, depth, folder=None, logits=logits_after):
        self.limits, self.depth, self.executor = limits, depth, HashingExecutor(limits)
        self.executor.logits_after = logits
        self.cache, self.memory = StageCache(self.executor, folder), RemoteCache(self.find, b"")
        self.folder = self.memory if folder else None
        self.queue, self.kept, self.answers, self.in_flight, self.most_in_flight = deque(), None, [], 0, 0

    def restart(self):
        self.queue.clear()
        self.memory.take_calls()
        self.kept, self.in_flight = None, 0

    def submit(self, orders):
        self.queue.append((Errands(self.kept, self.memory.take_calls()), orders, ticket := []))
        self.kept, self.in_flight = None, self.in_flight + bool(orders)
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        return ticket

    def flush(self):
        self.submit(())

    def keep_drafts(self, counts):
        self.kept = counts

    def collect(self, ticket, seconds):
        if ticket:
            self.in_flight -= 1
            self.answers += ticket
            return ticket
        while not ticket:
            self.run_one()
        return None

    def find(self, name, key):
        self.drain()
        return self.cache.find(name, key)

    def drain(self):
        while self.queue:
            self.run_one()

    def run_one(self):
        sys.setprofile(None)  # Ctrl-C does not reach another process
        errands, orders, ticket = self.queue.popleft()
        errands.run(self.cache, self.executor)
        rows = iter(self.executor.run([order.chunk for order in orders]) if orders else ())
        for order in orders:
            logits = np.array([next(rows) for _ in range(order.chunk.outputs)]).reshape(-1, VOCABULARY)
            ticket.append(order.answer(logits))


class Stages:
    outage = None

    def __init__(self, line):
        self.running, self.limits = line, line.limits

    def line(self):
        if self.outage:
            raise Unavailable(self.outage)
        return self.running

    def close(self):
        self.running.drain()


def start(depth=2, step_tokens=48, pages=8, slots=0, drafting=None, **options):
    stages = Stages(LateLine(Limits(step_tokens, 320, pages, slots, 99, False, 4), depth, **options))
    return PipelinedEngine(stages, drafting), stages


@pytest.mark.parametrize("seed", range(12))
def test_random_arrivals_cancellations_interrupts_and_preemption_change_no_answer(seed):
    rng, logits = random.Random(seed), copying(7)
    sizes = rng.choice([7, 48, 200]), rng.choice([5, 9])
    engine, stages = start(2 + seed % 2, *sizes, seed % 3 * 2, cost(), logits=logits)
    serve_at_random(engine, stages.running.executor, rng, turns=200)


@pytest.mark.parametrize("depth", [2, 3])
def test_sequences_are_dealt_evenly_to_the_steps_in_flight_and_only_tokens_come_back(depth):
    engine, stages = start(depth, pages=12)
    requests = [submit(engine, [1 + index], 20, index) for index in range(12)]
    answers = zip(*([read(engine, request, 1)[0] for request in requests] for _ in range(20)), strict=True)
    assert [list(answer) for answer in answers] == [alone([1 + index], 20, index) for index in range(12)]
    assert {len(step) for step in stages.running.executor.steps} == {12 // depth}
    assert stages.running.most_in_flight == depth
    assert all(isinstance(answer, list) for answer in stages.running.answers)


@pytest.mark.parametrize("length", [145, 146, 200])
def test_the_chunks_of_one_prompt_follow_each_other_down_the_line(length):
    engine, stages = start(3)
    engine.submit(request := Scoring(tokens := text(0, length)))
    rows = []
    while len(rows) < length:
        engine.wait([request])
        rows += list(request.take())
    np.testing.assert_array_equal(rows, [logits_after(tokens[: end + 1]) for end in range(length)])
    assert stages.running.most_in_flight == 3


@pytest.mark.parametrize("slots", [0, 2])
def test_a_sequence_that_is_alone_speculates_with_its_penalties(slots):
    sampling = {"repetition_penalty": 1.05, "presence_penalty": 0.1, "frequency_penalty": 0.02}
    sampling |= {"logit_bias": {3: 1.0}, "top_k": 20}
    engine, _ = start(slots=slots, drafting=cost(), logits=(logits := copying(9)))
    assert read(engine, submit(engine, text(0), 100, 5, **sampling), 100) == alone(text(0), 100, 5, logits, **sampling)
    assert engine.statistics().accepted_tokens > 30


def test_nan_fails_only_its_own_request():
    engine, _ = start()
    bad, good = submit(engine, [1, POISON], 5), submit(engine, [1, 2], 5)
    with pytest.raises(SkerryError, match="NaN"):
        read(engine, bad, 1)
    assert read(engine, good, 5) == alone([1, 2], 5)


def test_pages_and_snapshots_stay_with_the_stage_and_reach_its_disk(tmp_path):
    for reused in (0, 128):
        engine, stages = start(slots=2, folder=CacheFolder(tmp_path, b"", 1 << 20))
        assert read(engine, first := submit(engine, text(0, 150), 5), 5) == alone(text(0, 150), 5)
        assert first.reused == reused
        for kind in range(1, 6):
            assert read(engine, submit(engine, text(kind, 150), 1), 1) == alone(text(kind, 150), 1)
        assert len(stages.running.cache._held) <= 4 + 3  # the limit, and those that go with the next errands
        engine.close()


def test_an_outage_fails_requests_and_the_next_line_starts_with_an_empty_cache():
    engine, stages = start(slots=2)
    read(engine, running := submit(engine, text(0, 150), 50), 3)
    stages.outage = "It is gone."
    for request in (running, submit(engine, [1], 1)):
        with pytest.raises(Unavailable, match="It is gone"):
            read(engine, request, 47)
    stages.running, stages.outage = LateLine(replace(stages.limits, pages=5, slots=1), 3), None
    assert read(engine, later := submit(engine, text(0, 150), 9), 9) == alone(text(0, 150), 9)
    assert (later.reused, engine.limits.pages) == (0, 5)
    assert_every_page_is_free(engine)
