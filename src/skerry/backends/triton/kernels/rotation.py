"""Rotation, and writing to one layer's cache: float16 [pages, keys and values, heads, PAGE_TOKENS, head size]."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from skerry.backends.triton.kernels.rows import Gain
from skerry.backends.triton.step import Step
from skerry.cache.layout import PAGE_TOKENS
from skerry.ops import Heads

_PAGE = tl.constexpr(PAGE_TOKENS)
_LARGEST_HALF = tl.constexpr(65504.0)
_HEADS_AT_ONCE = 4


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
    if turn.interleaved or turn.pairs == 0:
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
    places: torch.Tensor,
    step: Step,
    heads: Heads,
    gains: tuple[Gain | None, ...],
    turn: Turn,
) -> torch.Tensor:
    """Takes queries, keys and values, and the gains of the first two."""
    out, size = torch.empty_like(projected[0]), heads.cache.head_size
    grid = len(out), triton.cdiv(heads.queries, _HEADS_AT_ONCE) + triton.cdiv(heads.cache.heads, _HEADS_AT_ONCE)
    _rotate_and_cache[grid](
        *projected, out, cache, step.positions, places, *gains, turn,
        heads.queries, heads.cache.heads, size, _HEADS_AT_ONCE, triton.next_power_of_2(size),
    )  # fmt: skip
    return out


@triton.jit
def _cache_latent(
    queries, compressed, own, shared, cache, positions, places, gain, turn,
    QUERIES: tl.constexpr, OWN: tl.constexpr, RANK: tl.constexpr, SHARED: tl.constexpr, AT_ONCE: tl.constexpr,
    CHANNELS: tl.constexpr, RANK_CHANNELS: tl.constexpr,
):  # fmt: skip
    """Programs are [tokens, runs of query heads and then one for the cache]."""
    token, run, channel = tl.program_id(0), tl.program_id(1), tl.arange(0, CHANNELS)[None, :]
    position = tl.load(positions + token)
    if run * AT_ONCE < QUERIES:
        head = run * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
        at = token * QUERIES + head % QUERIES
        query = queries + at * (OWN + SHARED)
        tl.store(own + at * OWN + channel, tl.load(query + channel, channel < OWN), (head < QUERIES) & (channel < OWN))
        turned = _norm_and_rotate(query + OWN, channel, None, turn, position, SHARED)
        tl.store(shared + at * SHARED + channel, turned, (head < QUERIES) & (channel < SHARED))
    else:
        source = compressed + token * (RANK + SHARED) + tl.arange(0, 1)[:, None]
        cached, column = cache + tl.load(places + token).to(tl.int64) * (RANK + SHARED), tl.arange(0, RANK_CHANNELS)
        latent = tl.load(source + column, (column < RANK)[None, :], 0.0).reshape(RANK_CHANNELS)
        latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + gain.epsilon)
        latent *= tl.load(gain.weight + column, column < RANK, 0.0)
        tl.store(cached + column, tl.clamp(latent, -_LARGEST_HALF, _LARGEST_HALF), column < RANK)
        key = _norm_and_rotate(source + RANK, channel, None, turn, position, SHARED)
        tl.store(cached + RANK + channel, tl.clamp(key, -_LARGEST_HALF, _LARGEST_HALF), channel < SHARED)


def cache_latent(
    queries: torch.Tensor,
    compressed: torch.Tensor,
    cache: torch.Tensor,
    places: torch.Tensor,
    step: Step,
    heads: Heads,
    gain: Gain | None,
    turn: Turn,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives the queries' own channels, and their shared channels after the rotation."""
    rank = heads.cache.value_size
    shared = heads.cache.head_size - rank
    own = queries.shape[1] // heads.queries - shared
    parts = (
        queries.new_empty(len(queries), heads.queries * own),
        queries.new_empty(len(queries), heads.queries * shared),
    )
    _cache_latent[len(queries), triton.cdiv(heads.queries, _HEADS_AT_ONCE) + 1](
        queries, compressed, *parts, cache, step.positions, places, gain, turn, heads.queries, own, rank, shared,
        _HEADS_AT_ONCE, triton.next_power_of_2(max(own, shared)), triton.next_power_of_2(rank),
    )  # fmt: skip
    return parts
