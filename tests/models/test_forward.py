"""Every backend against transformers."""

from itertools import pairwise

import numpy as np
import pytest

from skerry.executor import Chunk
from tests.models.running import PAGES, PROMPT, TOKENS, assert_same_logits, load
from tests.models.variants import VARIANTS
from tests.tiny import reference_logits

each_variant = pytest.mark.parametrize("variant", VARIANTS)
each_architecture = pytest.mark.parametrize("variant", ["llama", "granite"])


@each_variant
def test_whole_prompt(tiny, make_executor, variant):
    executor = make_executor(load(tiny(variant).folder).decoder)
    assert_same_logits(executor.run([PROMPT]), tiny(variant).logits)


@each_variant
def test_chunks_then_token_by_token_across_a_page(tiny, make_executor, variant):
    executor = make_executor(load(tiny(variant).folder).decoder)
    for start, end in pairwise([0, 1, 37, 122, *range(123, 134), 150]):
        logits = executor.run([Chunk(TOKENS[start:end], start, PAGES, end - start)])
        assert_same_logits(logits, tiny(variant).logits[start:end])


@each_variant
def test_inside_a_ragged_batch(tiny, make_executor, variant):
    executor, ours = make_executor(load(tiny(variant).folder).decoder), tiny(variant).logits
    other = TOKENS[:70:-1]
    theirs = reference_logits(tiny(variant).reference, other)
    first = [Chunk(other[:-1], 0, (0, 15), 2, 3), Chunk([7] * 9, 0, (1,), 0, 1), Chunk(TOKENS[:60], 0, PAGES, 1)]
    assert_same_logits(executor.run(first), np.concatenate([theirs[-3:-1], ours[59:60]]))
    second = [Chunk(TOKENS[60:], 60, PAGES, 90), Chunk(other[-1:], len(other) - 1, (0, 15), 1, 3)]
    assert_same_logits(executor.run(second), np.concatenate([ours[60:], theirs[-1:]]))


@each_architecture
@pytest.mark.parametrize("cuts", [(0, 1, 3), (0, 1, 2, 3)])
def test_ranges_of_blocks(tiny, make_executor, variant, cuts):
    decoder = load(tiny(variant).folder).decoder
    stages = [make_executor(decoder, range(start, stop)) for start, stop in pairwise(cuts)]
    for start, end in pairwise([0, 100, 101, 150]):
        state = None
        for stage in stages:
            state = stage.run([Chunk(TOKENS[start:end], start, PAGES, 1)], state)
        assert_same_logits(state, tiny(variant).logits[end - 1 : end])


@each_architecture
def test_step_without_outputs_in_pages_that_another_sequence_used(tiny, make_executor, variant):
    executor = make_executor(load(tiny(variant).folder).decoder)
    assert executor.run([Chunk(TOKENS[::-1], 0, PAGES, 0)]).shape == (0, 331)
    executor.run([Chunk(TOKENS[:70], 0, PAGES, 0)])
    assert_same_logits(executor.run([Chunk(TOKENS[70:71], 70, PAGES, 1)]), tiny(variant).logits[70:71])


@pytest.mark.parametrize("chunk", [Chunk([331], 0, (0,), 1), Chunk([1], 64, (0,), 1), Chunk([1], 0, (16,), 1)])
def test_steps_are_checked(tiny, make_executor, chunk):
    with pytest.raises(ValueError, match="outside the"):
        make_executor(load(tiny("llama").folder).decoder).run([chunk])
