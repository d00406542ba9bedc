import inspect
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from skerry import SkerryError
from skerry.engine import Engine, Generation, Sampler, Sampling, Scoring
from skerry.executor import Limits
from tests.engine.hashing_executor import POISON, VOCABULARY, HashingExecutor, logits_after


def start(step_tokens=48, context=256, pages=6, slots=0):
    executor = HashingExecutor(Limits(step_tokens, context, pages, slots))
    return Engine(executor), executor


def submit(engine, prompt, count, seed=0, chat=False):
    request = Generation(list(prompt), Sampler(Sampling(seed=seed), VOCABULARY), count, frozenset(), chat)
    engine.submit(request)
    return request


def read(engine, request, count):
    tokens = []
    for _ in range(count):
        engine.wait([request])
        tokens.append(request.take()[0])
    return tokens


def alone(prompt, count, seed=0):
    """What a sequence gives with no engine and no cache."""
    sampler, tokens = Sampler(Sampling(seed=seed), VOCABULARY), list(prompt)
    for _ in range(count):
        tokens.append(sampler.choose(logits_after(tokens), tokens))
    return tokens[len(prompt) :]


def assert_every_page_is_free(engine):
    scheduler = engine.scheduler
    assert scheduler.schedule() == []
    scheduler._forget_last_chat()
    assert scheduler.pool.take(scheduler.pool.free) == list(range(engine.limits.pages))
    assert scheduler.slots.take(scheduler.slots.free) == list(range(engine.limits.slots))


@pytest.mark.parametrize(("seed", "slots"), list(enumerate([0] * 12 + [1, 2, 3, 64] * 3)))
def test_random_arrivals_reads_and_cancellations_change_no_answer_and_lose_no_page(seed, slots):
    rng = random.Random(seed)
    engine, _ = start(step_tokens=rng.choice([3, 48, 512]), pages=rng.choice([4, 5, 9]), slots=slots)
    opening = rng.choices(range(POISON), k=150)
    live = []
    for turn in range(150):
        if turn < 100 and rng.random() < 0.25:
            prompt = opening[: rng.choice([0, 63, 64, 126, 150])] + rng.choices(range(POISON), k=rng.randint(1, 40))
            count = rng.randint(1, 40)
            live.append((submit(engine, prompt, count, turn, chat=rng.random() < 0.5), alone(prompt, count, turn)))
        if live:
            request, expected = entry = rng.choice(live)
            count = min(len(expected), rng.randint(0, 12))
            assert read(engine, request, count) == expected[:count]
            del expected[:count]
            if not expected or rng.random() < 0.05:
                request.cancel()
                live.remove(entry)
    for request, expected in live:
        assert read(engine, request, len(expected)) == expected
    assert_every_page_is_free(engine)


@pytest.mark.parametrize("slots", [0, 2])
def test_an_interrupt_at_any_call_harms_no_sequence(slots):
    prompts = [[1] * 62 + [2], [1] * 62, [3] * 60]
    expected = [alone(prompt, 4) for prompt in prompts]

    def run(interrupt_at):
        engine, _ = start(step_tokens=512, context=128, pages=3, slots=slots)
        read(engine, submit(engine, prompts[1], 1, chat=True), 1)
        requests = [submit(engine, prompt, 4, chat=True) for prompt in prompts]
        events = 0

        def interrupt(frame, event, _):
            nonlocal events
            if event in ("call", "c_return") and "skerry/engine" in inspect.getfile(frame).replace("\\", "/"):
                events += 1
                if events == interrupt_at:
                    raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            while unfinished := [request for request in requests if not request.finished]:
                engine._step(engine.check_open())
        except KeyboardInterrupt:
            assert unfinished
        finally:
            sys.setprofile(None)
        assert [read(engine, request, 4) for request in requests] == expected
        assert_every_page_is_free(engine)
        return events

    for interrupt_at in range(1, run(None) + 1):
        run(interrupt_at)


@pytest.mark.parametrize("slots", [0, 1])
def test_scoring_survives_preemption_and_gives_each_row_once(slots):
    engine, _ = start(pages=4, slots=slots)
    tokens = random.Random(0).choices(range(POISON), k=200)
    scoring, other = Scoring(tokens), submit(engine, [1] * 100, 50)
    engine.submit(scoring)
    rows = []
    while len(rows) < len(tokens):
        engine.wait([scoring])
        rows += list(scoring.take())
        read(engine, other, 6)
    np.testing.assert_array_equal(rows, [logits_after(tokens[: end + 1]) for end in range(len(tokens))])


def test_a_long_prompt_is_chunked_behind_the_tokens_of_running_sequences():
    engine, executor = start()
    running = submit(engine, [1], 20)
    read(engine, running, 1)
    submit(engine, [2] * 100, 1)
    read(engine, running, 3)
    assert [[len(chunk.tokens) for chunk in step] for step in executor.steps] == [[1], [1, 47], [1, 47], [1, 6]]


def test_a_stream_that_nobody_reads_stops_taking_part():
    engine, executor = start()
    forgotten = submit(engine, [1], 200)
    read(engine, submit(engine, [2], 30), 30)
    assert len(forgotten.results) == forgotten.lookahead
    assert len(executor.steps[-1]) == 1


def test_used_pages_are_taken_before_fresh_ones():
    engine, executor = start(pages=100)
    for token in range(5):
        read(engine, submit(engine, [token] * 100, 2), 2)
    assert {page for step in executor.steps for page in step[0].pages} == {0, 1}


@pytest.mark.parametrize(("chat", "first_computed"), [(True, 104), (False, 0)])
def test_only_a_chat_starts_from_the_last_turn(chat, first_computed):
    engine, executor = start()
    prompt = [1] * 100
    prompt += [*read(engine, submit(engine, prompt, 5, chat=chat), 5), 7, 8]
    executor.steps.clear()
    assert read(engine, submit(engine, prompt, 5, chat=chat), 5) == alone(prompt, 5)
    assert executor.steps[0][0].start == first_computed


@pytest.mark.parametrize(
    ("kept", "added", "first_computed"), [(105, [7], 104), (104, [7], 104), (104, [], 0), (103, [POISON - 1] * 3, 0)]
)
def test_a_recurrent_chat_starts_from_the_last_turn_only_if_it_extends_the_state(kept, added, first_computed):
    engine, executor = start(slots=2)
    prompt = [1] * 100
    prompt = (prompt + read(engine, submit(engine, prompt, 5, chat=True), 5))[:kept] + added
    read(engine, submit(engine, [2], 3), 3)
    executor.steps.clear()
    assert read(engine, submit(engine, prompt, 5, chat=True), 5) == alone(prompt, 5)
    assert executor.steps[0][0].start == first_computed


def test_sequences_wait_for_a_slot_and_compute_nothing_twice():
    engine, executor = start(slots=2)
    requests = [submit(engine, [token] * 10, 3) for token in range(5)]
    assert [read(engine, request, 3) for request in requests] == [alone([token] * 10, 3) for token in range(5)]
    assert max(map(len, executor.steps)) == 2
    assert sum(len(chunk.tokens) for step in executor.steps for chunk in step) == 5 * 12


def test_a_step_that_fails_halfway_restarts_its_recurrent_sequences(monkeypatch):
    engine, executor = start(slots=2)
    requests = [submit(engine, [token] * 10, 3) for token in range(2)]
    engine.wait(requests)

    def fail_after_one_chunk(chunks):
        HashingExecutor.compute(executor, chunks[:1])
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(executor, "compute", fail_after_one_chunk)
        read(engine, requests[0], 2)
    executor.steps.clear()
    assert [read(engine, requests[0], 2), read(engine, requests[1], 3)] == [alone([0] * 10, 3)[1:], alone([1] * 10, 3)]
    assert [chunk.start for chunk in executor.steps[0]] == [0, 0]


def test_nan_fails_only_its_own_request():
    engine, _ = start()
    poisoned, scoring, sound = submit(engine, [POISON], 5), Scoring([1, 2, POISON]), submit(engine, [1], 5)
    engine.submit(scoring)
    assert read(engine, sound, 5) == alone([1], 5)
    for request in (poisoned, scoring):
        with pytest.raises(SkerryError, match="are NaN"):
            request.take()
    assert_every_page_is_free(engine)


@pytest.mark.parametrize("slots", [0, 3])
def test_threads_share_steps_and_keep_their_own_answers(slots):
    engine, executor = start(pages=5, slots=slots)
    executor.before_step = lambda: time.sleep(0.0002)  # a real executor also lets go of the GIL
    prompts = [[token] * (10 * token + 1) for token in range(8)]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda prompt: read(engine, submit(engine, prompt, 60), 60), prompts))
    assert answers == [alone(prompt, 60) for prompt in prompts]
    assert max(map(len, executor.steps)) > 1
    assert_every_page_is_free(engine)


def test_closing_waits_for_the_step_and_then_fails_its_callers():
    engine, executor = start()
    in_step = threading.Event()
    executor.before_step = lambda: (in_step.set(), time.sleep(0.02))
    with ThreadPoolExecutor(2) as pool:
        answers = [pool.submit(read, engine, submit(engine, [token], 200), 200) for token in range(2)]
        in_step.wait()
        engine.close()
        assert all(isinstance(answer.exception(), SkerryError) for answer in answers)
