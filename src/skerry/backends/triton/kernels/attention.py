"""Attention over one layer's cache, which `rotation` writes."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import math

import torch
import triton
import triton.language as tl

from skerry.backends.triton.kernels.cache_codes import Coding, load_rows, mixed_rows, read_centres, read_codes
from skerry.backends.triton.kernels.rows import fit_halves
from skerry.backends.triton.step import CHUNK_FIELDS, Step
from skerry.cache.layout import PAGE_TOKENS
from skerry.ops import Heads

_PAGE = tl.constexpr(PAGE_TOKENS)
_CHUNK_FIELDS = tl.constexpr(CHUNK_FIELDS)
_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row with nothing to see yields no NaN
_MOST_SPLITS = 32


@triton.jit(do_not_specialize=["splits"])
def _attend(
    queries, shared, unmixed, cache, coding, sinks, chunks, pages, out, log_sums, scale, splits,
    GROUP: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, SHARED: tl.constexpr, WINDOW: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, CHANNELS: tl.constexpr, SHARED_CHANNELS: tl.constexpr, CODED: tl.constexpr,
):  # fmt: skip
    """Programs are [row tiles * splits, cached heads, chunks]. A row is one token's query for one head of the group.

    With `shared`, a key is a latent of SIZE channels, which is also the value, and then SHARED more.
    If CODED, the queries have been mixed as the keys were, so that they meet the codes themselves, and the result is
    still mixed. `unmixed` is what meets the centres.
    """
    PARTS: tl.constexpr = 2 if shared is None else 1
    head, chunk = tl.program_id(1), chunks + _CHUNK_FIELDS * tl.program_id(2)
    first_token, count, start, first_page = tl.load(chunk), tl.load(chunk + 1), tl.load(chunk + 2), tl.load(chunk + 3)
    backwards = tl.num_programs(0) - 1 - tl.program_id(0)  # the longest tiles start first
    first_row, split = backwards // splits * ROWS, backwards % splits
    if first_row < count * GROUP:
        row, channel = first_row + tl.arange(0, ROWS), tl.arange(0, CHANNELS)[None, :]
        token = tl.minimum(row // GROUP, count - 1)
        at = ((first_token + token) * HEADS + head) * GROUP + row % GROUP
        query, query_scale = fit_halves(tl.load(queries + at[:, None] * SIZE + channel, channel < SIZE, 0.0) * scale)

        if shared is not None:
            extra = tl.arange(0, SHARED_CHANNELS)[None, :]
            tail, tail_scale = fit_halves(tl.load(shared + at[:, None] * SHARED + extra, extra < SHARED, 0.0) * scale)
        if unmixed is not None:
            plain, plain_scale = fit_halves(load_rows(unmixed, at[:, None], coding.key_part) * scale)

        earliest = 0 if WINDOW is None else tl.maximum(start + tl.min(token) + 1 - WINDOW, 0) // KEYS
        visible = (start + tl.max(token)) // KEYS + 1
        share = (visible - earliest + splits - 1) // splits
        largest = tl.full((ROWS,), _NO_SCORE, tl.float32)
        total = tl.full((ROWS,), 0, tl.float32)
        if sinks is not None:
            largest = tl.where(split == 0, tl.load(sinks + head * GROUP + row % GROUP) * _LOG2_E, largest)
            total = tl.where(split == 0, total + 1, total)
        mixed = tl.full((ROWS, CHANNELS), 0, tl.float32)
        for index in range(earliest + split * share, tl.minimum(visible, earliest + (split + 1) * share)):
            first = index * KEYS
            page, position = tl.load(pages + first_page + first // _PAGE).to(tl.int64), first + tl.arange(0, KEYS)
            written = (position < start + count)[:, None]
            if not CODED:
                entries = cache + ((page * PARTS * HEADS + head) * _PAGE + first % _PAGE) * (SIZE + SHARED)
                entries += tl.arange(0, KEYS)[:, None] * (SIZE + SHARED)
                keys = tl.load(entries + channel, written & (channel < SIZE), 0.0)
                scores = tl.dot(query, keys.trans()) * query_scale[:, None]
                if shared is not None:
                    key_tails = tl.load(entries + SIZE + extra, written & (extra < SHARED), 0.0)
                    scores += tl.dot(tail, key_tails.trans()) * tail_scale[:, None]
            else:
                words, slot = cache + (page * HEADS + head) * coding.head.value.page_words, position[:, None] % _PAGE
                keys, key_scales = read_codes(
                    words, coding.key_part if shared is None else coding.value_part, slot, written
                )
                scores = tl.dot(query, keys.trans()) * query_scale[:, None] * key_scales[None, :]
                if shared is not None:
                    key_tails, tail_scales = read_codes(words, coding.key_part, slot, written)
                    scores += tl.dot(tail, key_tails.trans()) * tail_scale[:, None] * tail_scales[None, :]
                if unmixed is not None:  # a quarter of any share of a turned centre is within float16
                    centres = (read_centres(words, coding, slot, written) / 4).to(tl.float16)
                    scores += tl.dot(plain, centres.trans()) * (4 * plain_scale[:, None])
            back = (start + token)[:, None] - position[None, :]
            seen = back >= 0 if WINDOW is None else (back >= 0) & (back < WINDOW)
            scores = tl.where(seen, scores, -float("inf"))
            new_largest = tl.maximum(largest, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - new_largest[:, None]), tl.exp2(largest - new_largest)
            if not CODED:
                if shared is None:
                    values = tl.load(entries + HEADS * _PAGE * SIZE + channel, written & (channel < SIZE), 0.0)
                else:
                    values = keys
                mixed = tl.dot(weights.to(tl.float16), values, mixed * fade[:, None])
            else:
                if shared is None:
                    values, value_scales = read_codes(words, coding.value_part, slot, written)
                else:
                    values, value_scales = keys, key_scales
                scaled, size = fit_halves(weights * value_scales[None, :])
                mixed = mixed * fade[:, None] + tl.dot(scaled, values) * size[:, None]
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


def attend(
    queries: torch.Tensor,
    shared: torch.Tensor | None,
    cache: torch.Tensor,
    coding: Coding | None,
    sinks: torch.Tensor | None,
    step: Step,
    heads: Heads,
    processors: int,
) -> torch.Tensor:
    """Where there are too few queries to occupy the GPU, each one's pages are split among several programs."""
    size, group = heads.cache.value_size, heads.queries // heads.cache.heads
    extra, unmixed = heads.cache.head_size - size, None
    if coding:
        unmixed = (queries if shared is None else shared) if coding.head.value.centred else None
        queries = mixed_rows(queries, coding.key_part if shared is None else coding.value_part)
        shared = None if shared is None else mixed_rows(shared, coding.key_part)
        size, extra = (0 if x is None else x.shape[1] // heads.queries for x in (queries, shared))
    channels, shared_channels = (max(16, triton.next_power_of_2(count)) for count in (size, extra))
    wide = channels > 256
    rows = 16 if step.shape.longest * group <= 16 else 32 if wide else 64
    keys = 512 // rows if wide else PAGE_TOKENS
    if coding:  # decoding a tile takes many registers
        rows, keys = (max(16, min(count, 4096 // channels)) for count in (rows, keys))
    busy = max(step.shape.chunks, len(queries) * group // rows) * heads.cache.heads
    splits = max(1, min(_MOST_SPLITS, 2 * processors // busy))
    parts = queries.new_empty(len(queries), heads.queries * splits * size)
    log_sums = queries.new_empty(len(queries) * heads.queries, splits)
    grid = triton.cdiv(step.shape.longest * group, rows) * splits, heads.cache.heads, step.shape.chunks
    _attend[grid](
        queries, shared, unmixed, cache, coding, sinks, step.chunks, step.pages, parts, log_sums,
        heads.score_scale * _LOG2_E.value, splits, group, heads.cache.heads, size, extra, heads.window or None,
        rows, keys, channels, shared_channels, coding is not None,
        num_warps=8 if wide else 4, num_stages=3 if channels <= 128 and not coding else 1,
    )  # fmt: skip
    out = parts if splits == 1 else torch.empty_like(queries)
    if splits > 1:
        _merge[(len(log_sums),)](parts, log_sums, out, splits, size, _MOST_SPLITS, channels)
    return mixed_rows(out, coding.value_part, back=True) if coding else out
