import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from skerry import SkerryError
from skerry.cache.folder import CacheFolder
from skerry.cache.layout import PAGE_TOKENS
from skerry.engine import Scoring, scheduler
from tests.engine.driving import (
    alone,
    assert_every_page_is_free,
    copying,
    cost,
    read,
    start,
    step_with_an_interrupt,
    submit,
)
from tests.engine.hashing_executor import POISON, HashingExecutor, logits_after
from tests.engine.random_arrivals import serve_at_random


@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize(("seed", "slots"), list(enumerate([0] * 8 + [1, 2, 3, 64] * 2)))
def test_random_arrivals_reads_and_cancellations_change_no_answer_and_lose_no_page(seed, slots, drafts, tmp_path):
    rng = random.Random(2 * seed + drafts)
    engine, executor = start(
        logits=copying(7) if drafts else logits_after,
        drafting=cost() if drafts else None,
        step_tokens=rng.choice([5, 48, 512]),
        step_outputs=rng.choice([8, 128]),
        pages=(pages := rng.choice([4, 5, 9])),
        slots=slots,
        cached_pages=rng.choice([0, 2, 9]),
        keeps_latest=rng.random() < 0.5,
        snapshots=rng.choice([0, 1, 3, 9]),
        folder=CacheFolder(tmp_path, b"", rng.choice([300, 3000])) if seed % 3 == 0 else None,
    )
    serve_at_random(engine, executor, rng)
    done = engine.statistics()
    assert done.preemptions or pages > 4
    assert 0 < done.accepted_tokens < done.drafted_tokens or not drafts
    chunks = [chunk for step in executor.steps for chunk in step]
    assert all(chunk.start // PAGE_TOKENS == (chunk.start + chunk.drafted) // PAGE_TOKENS for chunk in chunks)


@pytest.mark.parametrize("slots", [0, 8])
def test_a_long_queue_takes_no_pages_and_is_not_searched_for_each_of_its_members(slots, monkeypatch):
    engine, _ = start(step_tokens=512, pages=2000, slots=slots)
    requests, looks = [submit(engine, [1, 2], 2) for _ in range(1000)], []
    monkeypatch.setattr(scheduler, "_paused", lambda request: looks.append(request))
    engine.advance(requests)
    assert engine.statistics().held_pages == (slots or 128)
    assert len(looks) < 200
    assert [read(engine, request, 2) for request in requests] == [alone([1, 2], 2)] * 1000


@pytest.mark.parametrize("slots", [0, 2])
def test_an_interrupt_at_any_call_harms_no_sequence(slots):
    prompts = [[1] * 126 + [2], [1] * 65, [3] * 63]
    expected = [alone(prompt, 3) for prompt in prompts]
    for interrupt_at in itertools.count(1):
        engine, _ = start(step_tokens=512, context=192, pages=3, slots=slots, cached_pages=1)
        read(engine, submit(engine, prompts[1], 1), 1)
        requests = [submit(engine, prompt, 3) for prompt in prompts]
        interrupted = step_with_an_interrupt(engine, interrupt_at, until=requests)
        assert [read(engine, request, 3) for request in requests] == expected
        assert_every_page_is_free(engine)
        if not interrupted:
            break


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
    engine, executor = start(pages=100, cached_pages=0)
    for token in range(5):
        read(engine, submit(engine, [token] * 100, 2), 2)
    assert {page for step in executor.steps for page in step[0].pages} == {0, 1}


def test_a_long_prompt_takes_small_chunks_beside_a_stream_and_lets_a_short_prompt_by():
    engine, executor = start(step_tokens=512, context=2048, pages=64)
    running = submit(engine, [1], 3)
    read(engine, running, 1)
    long, _ = submit(engine, [2] * 1200, 1), submit(engine, [3] * 100, 1)
    read(engine, long, 1)
    sizes = [[len(chunk.tokens) for chunk in step] for step in executor.steps[1:]]
    assert sizes == [[1, 64, 64], [1, 36, 92], [512], [512], [20]]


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
