"""Each page's centre: a running mean of the pages' first keys, turned to the position at which the page starts."""

import functools

import numpy as np

from skerry.backends.cpu.kernels.loops import copy_normed, vectors, widen
from skerry.backends.cpu.kernels.pages import Paged, Span
from skerry.backends.cpu.kernels.rotary import rotate
from skerry.backends.cpu.kernels.slots import Run
from skerry.backends.cpu.vector import Kernel, address, f32, i64, integer, minimum, real, strided, to_half
from skerry.cache.codes import CENTRE_PAGES, CodedHead
from skerry.cache.layout import PAGE_TOKENS
from skerry.ops import Rotation

TURN_ONE = 32767


class Centre(Paged):
    runs = address()
    keys_in = strided(f32)
    first_channel = integer()
    heads = integer()
    turns = address(f32)  # [position, 2, pairs]
    page_turns = address(f32)
    key_norm = address(f32)
    key_epsilon = real()


@functools.cache
def turns_as_words(rotation: Rotation) -> np.ndarray:
    """int16 [pair, token, 2]: the cosine and sine that take a centre to each token of its page."""
    turns = rotation.page_table()[:PAGE_TOKENS].transpose(2, 0, 1)
    return np.ascontiguousarray(np.rint(turns * TURN_ONE), np.int16)


def place_centres(k: Kernel, codes: CodedHead, pairs: int, interleaved: bool, normed: bool) -> None:
    """One item is all of a sequence's tokens in the step, since each page's centre follows from the one before."""
    stage, size = Centre(k.pointer()), codes.keys.size
    run, spans, first_span = Run(stage.runs)[k.integer()], Span(stage.spans), k.variable(i64)
    key, before = k.scratch(f32, size), k.scratch(f32, size)
    first_page, stop_page = (
        (end + (PAGE_TOKENS - 1)) // PAGE_TOKENS for end in (run.position, run.position + run.count)
    )
    with k.loop(first_page, stop_page) as number, k.loop(stage.heads) as head:
        with k.repeat():
            k.leave_if(spans[first_span.value].first.equals(run.first))
            first_span.value += 1
        pages, position = spans[first_span.value].pages, number * PAGE_TOKENS
        row = stage.keys_in[run.first + position - run.position]
        norm = (stage.key_norm, stage.key_epsilon) if normed else None
        copy_normed(k, row + stage.first_channel + head * size, key, size, norm)
        rotate(k, key, stage.turns + position * (2 * pairs), pairs, interleaved)
        if not codes.turning:
            rotate(k, key, stage.page_turns + (PAGE_TOKENS + 1) * 2 * pairs, pairs, interleaved)
        with k.when(number > 1):  # a sequence's first token is unlike the others
            widen(k, stage.head(pages[number - 1], head, codes.page_words) + codes.centre_at, before, size)
            rotate(k, before, stage.page_turns + PAGE_TOKENS * 2 * pairs, pairs, interleaved)
            for channel, lanes in vectors(k, size):
                old, new = (before + channel).load(lanes), (key + channel).load(lanes)
                (key + channel).store(old + (new - old) / minimum(number, CENTRE_PAGES).to(f32))
        centre = stage.head(pages[number], head, codes.page_words) + codes.centre_at
        for channel, lanes in vectors(k, size):
            (centre + channel).store(to_half((key + channel).load(lanes)))
