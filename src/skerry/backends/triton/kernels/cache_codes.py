"""The q8 and q4 caches that `skerry.cache.codes` describes. One layer's is int16 [pages, heads, words]."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from skerry.backends.triton.kernels.inputs import nearest
from skerry.backends.triton.step import CHUNK_FIELDS, Step
from skerry.cache.codes import CENTRE_PAGES, PAGE_TOKENS, SHARE_ONE, SMALLEST_SCALE, Codes
from skerry.ops import Heads

_PAGE, _CHUNK_FIELDS = tl.constexpr(PAGE_TOKENS), tl.constexpr(CHUNK_FIELDS)
_CENTRE_PAGES, _SHARE_ONE = tl.constexpr(CENTRE_PAGES), tl.constexpr(SHARE_ONE)
_SMALLEST_SCALE, _LARGEST_HALF = tl.constexpr(SMALLEST_SCALE), tl.constexpr(65504.0)


@dataclass(frozen=True)
class _Vector:
    """What a kernel is specialised on, for keys or for values."""

    codes: Codes
    channels: int  # a power of two that holds them
    runs: tuple[int, ...]  # the first channel of each mixing
    stages: int  # of its Hadamard transform
    words_at: int
    scales_at: int


@dataclass(frozen=True)
class _Entries:
    kinds: int  # keys and values, or only a latent and the rest of its key
    heads: int
    size: int
    latent: int


class Part(NamedTuple):
    vector: tl.constexpr
    factors: torch.Tensor  # [runs, channels], and 1 outside a run


class Coding(NamedTuple):
    head: tl.constexpr  # of a CodedHead
    key_part: Part
    value_part: Part  # Triton's tuples have `values` of their own
    turns: torch.Tensor  # the rotation's `page_table`
    pairs: tl.constexpr
    interleaved: tl.constexpr


def coding_of(heads: Heads, device: torch.device) -> Coding | None:
    head, rotation = heads.cache.codes, heads.rotation
    if head is None:
        return None

    def part(codes: Codes, words_at: int, scales_at: int) -> Part:
        runs, channels = codes.mixings(), max(16, triton.next_power_of_2(codes.size))
        factors = np.array([np.pad(f, (first, channels - first - len(f)), constant_values=1) for first, f in runs])
        firsts, stages = tuple(first for first, _ in runs), len(runs[0][1]).bit_length() - 1
        vector = _Vector(codes, channels, firsts, stages, words_at, scales_at)
        return Part(tl.constexpr(vector), torch.tensor(factors, device=device))

    parts = part(head.keys, 0, head.key_scales_at), part(head.values, head.values_at, head.value_scales_at)
    turns, pairs = torch.tensor(rotation.page_table(), device=device), len(rotation.frequencies)
    return Coding(tl.constexpr(head), *parts, turns, tl.constexpr(pairs), tl.constexpr(rotation.interleaved))


@triton.jit
def _taken(x, channel):
    return tl.gather(x, tl.broadcast_to(channel, x.shape), 1)


@triton.jit
def _hadamard(x, FIRST: tl.constexpr, STAGES: tl.constexpr):
    channel = tl.arange(0, x.shape[1])[None, :]
    inside = (channel >= FIRST) & (channel < FIRST + (1 << STAGES))
    for stage in tl.static_range(STAGES):
        other = _taken(x, tl.where(inside, FIRST + (channel - FIRST ^ 1 << stage), channel))
        x = tl.where(inside, tl.where(channel - FIRST & 1 << stage == 0, x + other, other - x), x)
    return x


@triton.jit
def _mix(x, part):
    V: tl.constexpr = part.vector.value
    for run in tl.static_range(len(V.runs)):
        x *= tl.load(part.factors + run * V.channels + tl.arange(0, V.channels))[None, :]
        x = _hadamard(x, V.runs[run], V.stages)
    return x


@triton.jit
def _unmix(x, part):
    V: tl.constexpr = part.vector.value
    for run in tl.static_range(len(V.runs) - 1, -1, -1):
        x = _hadamard(x, V.runs[run], V.stages)
        x *= tl.load(part.factors + run * V.channels + tl.arange(0, V.channels))[None, :]
    return x


@triton.jit
def load_rows(x, row, part):
    V: tl.constexpr = part.vector.value
    channel = tl.arange(0, V.channels)[None, :]
    return tl.load(x + row * V.codes.size + channel, channel < V.codes.size, 0.0)


@triton.jit
def _mix_rows(x, out, part, BACK: tl.constexpr):
    V: tl.constexpr = part.vector.value
    row, channel = tl.program_id(0).to(tl.int64), tl.arange(0, V.channels)[None, :]
    if BACK:
        mixed = tl.load(x + row * V.codes.padded + channel, channel < V.codes.padded, 0.0)
        tl.store(out + row * V.codes.size + channel, _unmix(mixed, part), channel < V.codes.size)
    else:
        tl.store(out + row * V.codes.padded + channel, _mix(load_rows(x, row, part), part), channel < V.codes.padded)


def mixed_rows(x: torch.Tensor, part: Part, back: bool = False) -> torch.Tensor:
    """Each head of each token mixed, which pads it, or brought back from that."""
    codes = part.vector.value.codes
    before, after = (codes.padded, codes.size) if back else (codes.size, codes.padded)
    out = x.new_empty(len(x), x.shape[1] // before * after)
    _mix_rows[(x.numel() // before,)](x, out, part, back, num_warps=_warps(part))
    return out


def _warps(part: Part) -> int:
    warps: int = max(1, part.vector.value.channels // 128)
    return warps


@triton.jit
def _pairing(coding):
    """For each channel of a key: its pair, its partner, and the sign of the partner's term, or 0 if it never turns."""
    channel = tl.arange(0, coding.key_part.vector.value.channels)[None, :]
    if coding.interleaved or coding.pairs == 0:
        pair, leads, other = channel // 2, channel % 2 == 0, channel ^ 1
    else:
        pair, leads = channel % coding.pairs, channel < coding.pairs
        other = (channel + coding.pairs) % (2 * coding.pairs)
    return pair, other, tl.where(channel < 2 * coding.pairs, tl.where(leads, -1.0, 1.0), 0.0)


@triton.jit
def _turned(x, coding, turn):
    """`x` is [1, channels], and `turn` is [rows, 1]: rows of the table."""
    pair, other, sign = _pairing(coding)
    cosines = coding.turns + turn * 2 * coding.pairs + pair
    turning = tl.broadcast_to(sign != 0, cosines.shape)
    return x * tl.load(cosines, turning, 1.0) + sign * _taken(x, other) * tl.load(cosines + coding.pairs, turning, 0.0)


@triton.jit
def _centre(page, coding):
    H: tl.constexpr = coding.head.value
    channel = tl.arange(0, coding.key_part.vector.value.channels)[None, :]
    return tl.load(page + H.centre_at + channel, channel < H.keys.size, 0).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _shares(page, coding, slot):
    return (page + coding.head.value.shares_at).to(tl.pointer_type(tl.int8)) + slot


@triton.jit
def read_centres(page, coding, slot, written):
    """What the keys at `slot`, [rows, 1], had taken off before they were mixed."""
    centre = _centre(page, coding)
    if coding.head.value.turning:
        centre = _turned(centre, coding, slot)
    return centre * (tl.load(_shares(page, coding, slot), written, 0).to(tl.float32) / _SHARE_ONE)


@triton.jit
def read_codes(page, part, slot, written):
    """The integers as float16 [rows, channels], and each row's scale."""
    V: tl.constexpr = part.vector.value
    WIDTH: tl.constexpr = 16 // V.codes.fields
    channel = tl.arange(0, V.channels)[None, :]
    word, field, real = channel % V.codes.words, channel // V.codes.words % V.codes.fields, channel < V.codes.padded
    row = page + V.words_at + slot * V.codes.all_words
    numbers = tl.load(row + word, written & real, 0).to(tl.int32) << 32 - WIDTH * (field + 1) >> 32 - WIDTH
    if V.codes.extra_words > 0:
        extra = tl.load(row + V.codes.words + word % V.codes.extra_words, written & real, 0).to(tl.int32)
        numbers = 2 * numbers + (extra >> 4 * (word // V.codes.extra_words) + field & 1)
    scales = (tl.load(page + V.scales_at + slot, written, 0).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return numbers.to(tl.float16), scales.reshape(slot.shape[0])


@triton.jit
def _joined(fields, COUNT: tl.constexpr, WORDS: tl.constexpr, WIDTH: tl.constexpr):
    """Word w takes channels w, WORDS + w and so on, WIDTH bits of each."""
    channel, words = tl.arange(0, fields.shape[1])[None, :], tl.full(fields.shape, 0, tl.int32)
    for field in tl.static_range(COUNT):
        words |= (_taken(fields, (field * WORDS + channel) % fields.shape[1]) & (1 << WIDTH) - 1) << field * WIDTH
    return tl.where(channel < WORDS, words, 0)


@triton.jit
def _write_codes(x, page, part, slot):
    V: tl.constexpr = part.vector.value
    C: tl.constexpr = V.codes
    x, channel = _mix(x, part), tl.arange(0, V.channels)[None, :]
    extreme = tl.where(-tl.min(x) >= tl.max(x), tl.min(x), tl.max(x))
    for index in tl.static_range(len(C.reaches)):
        bits = (extreme * (1 / C.reaches[index])).to(tl.int32, bitcast=True) & -0x10000
        scale = bits.to(tl.float32, bitcast=True)
        exact = x * tl.div_rn(1.0, tl.where(tl.abs(scale) > _SMALLEST_SCALE, scale, float("inf")))
        rounded = nearest(tl.clamp(exact, C.lowest * 1.0, -1.0 - C.lowest))
        error = tl.sum((exact - rounded) * (exact - rounded)) * scale * scale
        if index == 0:
            best, best_bits, least = rounded, bits, error
        else:
            best, best_bits = tl.where(error < least, rounded, best), tl.where(error < least, bits, best_bits)
            least = tl.minimum(error, least)
    numbers, row = best.to(tl.int32), page + V.words_at + slot * C.all_words
    tl.store(page + V.scales_at + slot, (best_bits >> 16).to(tl.int16))
    if C.extra_words > 0:
        lowest = _joined(_joined(numbers, C.fields, C.words, 1), 4, C.extra_words, 4)
        tl.store(row + C.words + channel, lowest.to(tl.int16), channel < C.extra_words)
        numbers >>= 1
    tl.store(row + channel, _joined(numbers, C.fields, C.words, 16 // C.fields).to(tl.int16), channel < C.words)


@triton.jit
def _entry(entries, token, head, part, FIRST: tl.constexpr, KIND: tl.constexpr, E: tl.constexpr):
    """A key or value as `rotation` left it, in pages of float32."""
    V: tl.constexpr = part.vector.value
    row = ((token // _PAGE * E.kinds + KIND) * E.heads + head) * _PAGE + token % _PAGE
    channel = tl.arange(0, V.channels)[None, :]
    return tl.load(entries + row.to(tl.int64) * E.size + FIRST + channel, channel < V.codes.size, 0.0)


@triton.jit
def _place_centres(entries, cache, coding, chunks, pages, E: tl.constexpr):
    """Programs are [chunks, heads]. Each goes through the pages that its chunk begins, as a centre follows the last."""
    H: tl.constexpr = coding.head.value
    head, chunk = tl.program_id(1), chunks + _CHUNK_FIELDS * tl.program_id(0)
    first_token, count, start, first_page = tl.load(chunk), tl.load(chunk + 1), tl.load(chunk + 2), tl.load(chunk + 3)
    begun, turn = (start + _PAGE - 1) // _PAGE, tl.full((1, 1), _PAGE, tl.int32)
    before = tl.load(pages + first_page + tl.maximum(begun - 1, 0)).to(tl.int64)
    previous = _centre(cache + (before * E.heads + head) * H.page_words, coding)
    channel = tl.arange(0, previous.shape[1])[None, :]
    for number in range(begun, (start + count + _PAGE - 1) // _PAGE):
        centre = _entry(entries, first_token + number * _PAGE - start, head, coding.key_part, E.latent, 0, E)
        if not H.turning:
            centre = _turned(centre, coding, turn + 1)
        if number > 1:
            moved = _turned(previous, coding, turn)
            centre = moved + tl.div_rn(centre - moved, tl.minimum(number, _CENTRE_PAGES).to(tl.float32))
        half = tl.clamp(centre, -_LARGEST_HALF, _LARGEST_HALF).to(tl.float16)
        page = cache + (tl.load(pages + first_page + number).to(tl.int64) * E.heads + head) * H.page_words
        tl.store(page + H.centre_at + channel, half.to(tl.int16, bitcast=True), channel < H.keys.size)
        previous = half.to(tl.float32)


@triton.jit
def _encode(entries, cache, coding, places, E: tl.constexpr):
    """Programs are [tokens, heads]."""
    H: tl.constexpr = coding.head.value
    token, head = tl.program_id(0), tl.program_id(1)
    place = tl.load(places + token)
    page, slot = cache + (place.to(tl.int64) // _PAGE * E.heads + head) * H.page_words, place % _PAGE
    key = _entry(entries, token, head, coding.key_part, E.latent, 0, E)
    if H.centred:
        centre = _centre(page, coding)
        if H.turning:
            centre = _turned(centre, coding, tl.full((1, 1), 0, tl.int32) + slot)
        ratio = tl.div_rn(tl.sum(key * centre), tl.maximum(tl.sum(centre * centre), _SMALLEST_SCALE))
        share = nearest(tl.clamp(ratio * _SHARE_ONE, -127.0, 127.0))
        tl.store(_shares(page, coding, slot), share.to(tl.int8))
        key -= centre * (share / _SHARE_ONE)
    _write_codes(key, page, coding.key_part, slot)
    _write_codes(_entry(entries, token, head, coding.value_part, 0, E.kinds - 1, E), page, coding.value_part, slot)


def write(entries: torch.Tensor, cache: torch.Tensor, coding: Coding, step: Step, heads: Heads) -> None:
    """`entries` holds the step's tokens in order, laid out as a float16 cache is."""
    layer = heads.cache
    shape = _Entries(*layer.entry_shape, layer.latent or 0)
    if coding.head.value.centred:
        _place_centres[step.shape.chunks, layer.heads](
            entries, cache, coding, step.chunks, step.pages, shape, num_warps=1
        )
    _encode[step.shape.tokens, layer.heads](
        entries, cache, coding, step.places, shape, num_warps=_warps(coding.value_part)
    )
