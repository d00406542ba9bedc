"""Writing to and attending over one layer's cache: float16 [pages, keys and values, heads, PAGE_TOKENS, head size]."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from skerry.backends.triton.kernels.rows import Gain, fit_halves
from skerry.backends.triton.step import Step
from skerry.cache.layout import PAGE_TOKENS
from skerry.ops import Heads

_PAGE = tl.constexpr(PAGE_TOKENS)
_LARGEST_HALF = tl.constexpr(65504.0)
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row with nothing to see yields no NaN
_MOST_SPLITS = 32


class Turn(NamedTuple):
    """A `Rotation` on the device."""

    frequencies: torch.Tensor
    magnitude: float
    pairs: tl.constexpr
    interleaved: tl.constexpr


@triton.jit
def _norm_and_rotate(head, channel, gain, turn, position, SIZE: tl.constexpr):
    """Takes pointers to heads [H, 1], and channels [1, C]."""
    turned = channel < 2 * turn.pairs
    if turn.interleaved:
        pair, leads, other = channel // 2, channel % 2 == 0, channel ^ 1
    else:
        pair, leads, other = channel % turn.pairs, channel < turn.pairs, (channel + turn.pairs) % (2 * turn.pairs)
    x, partner = tl.load(head + channel, channel < SIZE, 0.0), tl.load(head + other, turned, 0.0)
    if gain is not None:
        inverse = tl.rsqrt(tl.sum(x * x, 1) / SIZE + gain.epsilon)[:, None]
        x *= inverse * tl.load(gain.weight + channel, channel < SIZE, 0.0)
        partner *= inverse * tl.load(gain.weight + other, turned, 0.0)
    angle = position.to(tl.float32) * tl.load(turn.frequencies + pair, turned, 0.0)
    rotated = x * tl.cos(angle) + tl.where(leads, -partner, partner) * tl.sin(angle)
    return tl.where(turned, rotated * turn.magnitude, x)


@triton.jit
def _rotate_and_cache(
    queries, keys, values, out, cache, positions, places, query_gain, key_gain, turn,
    QUERIES: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, AT_ONCE: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Programs are [tokens, runs of query heads and then runs of cached heads]."""
    QUERY_RUNS: tl.constexpr = (QUERIES + AT_ONCE - 1) // AT_ONCE
    token, run, channel = tl.program_id(0), tl.program_id(1), tl.arange(0, CHANNELS)[None, :]
    position = tl.load(positions + token)
    if run < QUERY_RUNS:
        head = run * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
        at = (token * QUERIES + head % QUERIES) * SIZE
        query = _norm_and_rotate(queries + at, channel, query_gain, turn, position, SIZE)
        tl.store(out + at + channel, query, (head < QUERIES) & (channel < SIZE))
    else:
        head = (run - QUERY_RUNS) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
        at = (token * HEADS + head % HEADS) * SIZE
        place = tl.load(places + token).to(tl.int64)
        key = _norm_and_rotate(keys + at, channel, key_gain, turn, position, SIZE)
        value = tl.load(values + at + channel, channel < SIZE)
        cached = cache + ((place // _PAGE * 2 * HEADS + head) * _PAGE + place % _PAGE) * SIZE + channel
        inside = (head < HEADS) & (channel < SIZE)
        tl.store(cached, tl.clamp(key, -_LARGEST_HALF, _LARGEST_HALF), inside)
        tl.store(cached + HEADS * _PAGE * SIZE, tl.clamp(value, -_LARGEST_HALF, _LARGEST_HALF), inside)


def rotate_and_cache(
    projected: tuple[torch.Tensor, ...],
    cache: torch.Tensor,
    step: Step,
    heads: Heads,
    gains: tuple[Gain | None, ...],
    turn: Turn,
) -> torch.Tensor:
    """Takes queries, keys and values, and the gains of the first two."""
    out, size, at_once = torch.empty_like(projected[0]), heads.cache.head_size, 4
    grid = len(out), triton.cdiv(heads.queries, at_once) + triton.cdiv(heads.cache.heads, at_once)
    _rotate_and_cache[grid](
        *projected, out, cache, step.positions, step.places, *gains, turn,
        heads.queries, heads.cache.heads, size, at_once, triton.next_power_of_2(size),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["splits"])
def _attend(
    queries, cache, chunks, pages, out, log_sums, scale, splits,
    GROUP: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Programs are [row tiles * splits, cached heads, chunks]. A row is one token's query for one head of the group."""
    head, chunk = tl.program_id(1), chunks + 4 * tl.program_id(2)
    first_token, count, start, first_page = tl.load(chunk), tl.load(chunk + 1), tl.load(chunk + 2), tl.load(chunk + 3)
    backwards = tl.num_programs(0) - 1 - tl.program_id(0)  # the longest tiles start first
    first_row, split = backwards // splits * ROWS, backwards % splits
    if first_row < count * GROUP:
        row, channel = first_row + tl.arange(0, ROWS), tl.arange(0, CHANNELS)[None, :]
        token = tl.minimum(row // GROUP, count - 1)
        at = ((first_token + token) * HEADS + head) * GROUP + row % GROUP
        query, query_scale = fit_halves(tl.load(queries + at[:, None] * SIZE + channel, channel < SIZE, 0.0) * scale)

        visible = (start + tl.max(token)) // _PAGE + 1
        share = (visible + splits - 1) // splits
        offset = tl.arange(0, _PAGE)
        largest = tl.full((ROWS,), _NO_SCORE, tl.float32)
        total = tl.full((ROWS,), 0, tl.float32)
        mixed = tl.full((ROWS, CHANNELS), 0, tl.float32)
        for index in range(split * share, tl.minimum(visible, (split + 1) * share)):
            page = tl.load(pages + first_page + index).to(tl.int64)
            keys = cache + (page * 2 * HEADS + head) * (_PAGE * SIZE) + offset[:, None] * SIZE + channel
            position = index * _PAGE + offset
            written = (position < start + count)[:, None] & (channel < SIZE)
            scores = tl.dot(query, tl.load(keys, written, 0.0).trans()) * query_scale[:, None]
            scores = tl.where(position[None, :] <= (start + token)[:, None], scores, -float("inf"))
            new_largest = tl.maximum(largest, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - new_largest[:, None]), tl.exp2(largest - new_largest)
            values = tl.load(keys + HEADS * _PAGE * SIZE, written, 0.0)
            mixed = tl.dot(weights.to(tl.float16), values, mixed * fade[:, None])
            total, largest = total * fade + tl.sum(weights, 1), new_largest

        total = tl.maximum(total, 1e-30)
        at, real = at * splits + split, row < count * GROUP
        tl.store(out + at[:, None] * SIZE + channel, mixed / total[:, None], real[:, None] & (channel < SIZE))
        tl.store(log_sums + at, largest + tl.log2(total), real)


@triton.jit(do_not_specialize=["splits"])
def _merge(parts, log_sums, out, splits, SIZE: tl.constexpr, SPLITS: tl.constexpr, CHANNELS: tl.constexpr):
    row, split, channel = tl.program_id(0), tl.arange(0, SPLITS)[:, None], tl.arange(0, CHANNELS)
    log_sum = tl.load(log_sums + row * splits + split, split < splits, -float("inf"))
    part = tl.load(parts + (row * splits + split) * SIZE + channel, (split < splits) & (channel < SIZE), 0.0)
    weight = tl.exp2(log_sum - tl.max(log_sum))
    tl.store(out + row * SIZE + channel, tl.sum(part * weight, 0) / tl.sum(weight), channel < SIZE)


def attend(queries: torch.Tensor, cache: torch.Tensor, step: Step, heads: Heads, processors: int) -> torch.Tensor:
    """Where there are too few queries to occupy the GPU, each one's pages are split among several programs."""
    size, group = heads.cache.head_size, heads.queries // heads.cache.heads
    channels = max(16, triton.next_power_of_2(size))
    rows = 16 if step.shape.longest * group <= 16 else 64
    busy = max(step.shape.chunks, len(queries) * group // rows) * heads.cache.heads
    splits = max(1, min(_MOST_SPLITS, 2 * processors // busy))
    parts = queries.new_empty(len(queries), heads.queries * splits * size)
    log_sums = queries.new_empty(len(queries) * heads.queries, splits)
    grid = triton.cdiv(step.shape.longest * group, rows) * splits, heads.cache.heads, step.shape.chunks
    _attend[grid](
        queries, cache, step.chunks, step.pages, parts, log_sums, heads.score_scale * math.log2(math.e), splits,
        group, heads.cache.heads, size, rows, channels, num_stages=3 if channels <= 128 else 1,
    )  # fmt: skip
    if splits == 1:
        return parts
    out = torch.empty_like(queries)
    _merge[(len(log_sums),)](parts, log_sums, out, splits, size, _MOST_SPLITS, channels)
    return out
