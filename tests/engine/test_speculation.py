"""Drafts, on an executor that shows any slip in pages or slots."""

import itertools
import random

import pytest

from skerry.engine.speculation.lookup import Lookup
from skerry.executor import Chunk, Limits, PageTable, check_step
from tests.engine.driving import (
    PERIOD,
    alone,
    assert_every_page_is_free,
    copying,
    cost,
    read,
    start,
    step_with_an_interrupt,
    submit,
    text,
)

ROOMY = {"step_tokens": 512, "context": 512}


@pytest.mark.parametrize("slots", [0, 1])
def test_an_interrupt_at_any_call_of_a_step_with_a_draft_is_harmless(slots):
    logits, prompt = copying(30), text(0, 60)
    expected = alone(prompt, 8, logits=logits)
    for interrupt_at in itertools.count(1):
        engine, executor = start(logits=logits, drafting=cost(), slots=slots, pages=8, **ROOMY)
        request = submit(engine, prompt, 8)
        first = read(engine, request, 1)
        interrupted = step_with_an_interrupt(engine, interrupt_at)
        assert first + read(engine, request, 7) == expected
        assert_every_page_is_free(engine)
        if not interrupted:
            break
    assert executor.steps[1][0].drafted == 3


def statistics_of(strength, step_cost, sequences=1):
    engine, _ = start(logits=copying(strength), drafting=step_cost, pages=8 * sequences, **ROOMY)
    requests = [submit(engine, text(seed), 400, seed) for seed in range(sequences)]
    while not all(request.finished for request in requests):
        engine.wait([request for request in requests if not request.finished])
        for request in requests:
            request.results.clear()
    return engine.statistics()


def test_copying_takes_few_steps_and_the_counts_add_up():
    done = statistics_of(30, cost(1 / 4))
    assert done.steps < 30
    assert done.drafted_tokens == done.accepted_tokens == done.generated_tokens - done.steps
    assert done.computed_tokens == 2 * PERIOD + 399


def test_drafts_stop_where_they_do_not_pay():
    assert statistics_of(0, cost(1 / 4)).drafted_tokens < 8
    dense, sparse = (statistics_of(5, cost(share)).drafted_tokens for share in (1, 1 / 32))
    assert dense > 5 * sparse
    alone_, batched = (statistics_of(5, cost(), count).drafted_tokens / count for count in (1, 12))
    assert alone_ > 2 * batched


@pytest.mark.parametrize("given", [1, 5, 3000])
def test_text_is_found_whether_it_came_in_the_prompt_or_token_by_token(given):
    whole = random.Random(0).choices(range(200_000), k=3000)
    tokens = whole[:given]
    lookup = Lookup(tokens)
    tokens += whole[given:]
    for start_ in range(0, 2900, 97):
        tokens += [7, *whole[start_ : start_ + 8]]
        lookup.catch_up()
        assert lookup.draft(20) == whole[start_ + 8 : start_ + 28]


def test_a_copy_goes_on_after_an_edit_and_a_loop_goes_round():
    tokens = [*range(100), 21, 22, 500, *range(20)]
    lookup = Lookup(tokens)
    lookup.catch_up()
    tokens += [900, 901, 21, 22]  # the latest 21, 22 went on with 500
    lookup.catch_up()
    assert lookup.draft(3) == [23, 24, 25]
    tokens += [700, 701] * 3
    lookup.catch_up()
    assert lookup.draft(5) == [700, 701, 700, 701, 700]


@pytest.mark.parametrize(
    "chunks",
    [
        [Chunk([1, 2], 0, [0], 2, drafted=2)],
        [Chunk([1] * 20, 0, [page], 20, drafted=19) for page in range(2)],
        [Chunk([1], 0, PageTable([0, 4]), 1)],
    ],
)
def test_a_step_that_kernels_could_not_trust_is_refused(chunks):
    with pytest.raises(ValueError, match=r"draft|pages"):
        check_step(chunks, Limits(64, 64, 4), 9)
