"""Mixes, rounds and packs the vectors of a quantized cache, as `skerry.cache.codes` describes."""

import functools
import math
import operator

import numpy as np

from skerry.backends.cpu.kernels.loops import copy, dot, padded, vectors, widen
from skerry.backends.cpu.kernels.rotary import rotate
from skerry.backends.cpu.vector import (
    Kernel,
    Pointer,
    Value,
    clip,
    f32,
    fma,
    i8,
    i32,
    maximum,
    minimum,
    nearest_int,
    rint,
    u16,
    u32,
    where,
)
from skerry.cache.codes import SHARE_ONE, SMALLEST_SCALE, CodedHead, Codes
from skerry.cache.layout import PAGE_TOKENS


def mixed(k: Kernel, source: Pointer, codes: Codes) -> Pointer:
    x = k.scratch(f32, codes.padded)
    copy(k, source, x, codes.size)
    if codes.padded > codes.size:
        (x + codes.size).store(k.constant(f32[codes.padded - codes.size], 0))
    for first, factors in codes.mixings():
        _multiply(k, x + first, factors)
        _hadamard(k, x + first, len(factors))
    return x


def unmix(k: Kernel, x: Pointer, codes: Codes) -> None:
    for first, factors in reversed(codes.mixings()):
        _hadamard(k, x + first, len(factors))
        _multiply(k, x + first, factors)


def _multiply(k: Kernel, x: Pointer, factors: np.ndarray) -> None:
    table = k.table(u32, factors.view(np.uint32).tolist()).cast(f32)
    for channel, lanes in vectors(k, len(factors)):
        (x + channel).store((x + channel).load(lanes) * (table + channel).load(lanes))


def _hadamard(k: Kernel, x: Pointer, size: int) -> None:
    lanes, strides = min(k.isa.lanes, size), [1 << shift for shift in range(size.bit_length() - 1)]
    with k.loop(0, size, lanes) as channel:
        vector = (x + channel).load(lanes)
        for stride in (stride for stride in strides if stride < lanes):
            signs = k.constant(f32[lanes], [-1 if lane & stride else 1 for lane in range(lanes)])
            vector = fma(vector, signs, vector.take(lane ^ stride for lane in range(lanes)))
        (x + channel).store(vector)
    for stride in (stride for stride in strides if stride >= lanes):
        with k.loop(0, size // 2, lanes) as index:
            place = x + (index + (index & -stride))
            low, high = place.load(lanes), (place + stride).load(lanes)
            place.store(low + high)
            (place + stride).store(low - high)


class CodeWriter:
    """Writes one token into one head's part of a page."""

    def __init__(self, k: Kernel, head: CodedHead, page: Pointer, place: Value) -> None:
        self._k, self._head, self._page, self._place = k, head, page, place

    def key(self, key: Pointer, page_turns: Pointer, pairs: int, interleaved: bool, by_token: bool) -> None:
        """Overwrites `key`."""
        k, head, page, place, size = self._k, self._head, self._page, self._place, self._head.keys.size
        if head.centred:
            centre = k.scratch(f32, size)
            widen(k, page + head.centre_at, centre, size)
            if head.turning:
                rotate(k, centre, page_turns + place * (2 * pairs), pairs, interleaved)
            ratio = dot(k, key, centre, size) / maximum(SMALLEST_SCALE, dot(k, centre, centre, size))
            share = nearest_int(clip(ratio * SHARE_ONE, -127, 127)).to(i8)
            (page + head.shares_at).cast(i8)[place] = share
            for channel, lanes in vectors(k, size):
                part = (centre + channel).load(lanes) * (share.to(f32) / SHARE_ONE)
                (key + channel).store((key + channel).load(lanes) - part)
        words = page + place * head.keys.all_words if by_token else k.scratch(u16, head.keys.all_words)
        (page + head.key_scales_at)[place] = _encode(k, key, head.keys, words)
        if not by_token:
            with k.loop(head.keys.all_words // 2) as pair:
                page.cast(u32)[pair * PAGE_TOKENS + place] = words.cast(u32)[pair]

    def value(self, value: Pointer) -> None:
        head = self._head
        words = self._page + head.values_at + self._place * head.values.all_words
        (self._page + head.value_scales_at)[self._place] = _encode(self._k, value, head.values, words)


def _encode(k: Kernel, source: Pointer, codes: Codes, words: Pointer) -> Value:
    """Fill `words`, and give the scale as bfloat16."""
    x, width = mixed(k, source, codes), 16 // codes.fields
    scale = _best_scale(k, x, codes)
    inverse, lowest_bits = _inverse(scale), k.scratch(u16, 4 * codes.extra_words or 1)
    if 4 * codes.extra_words > codes.words:
        (lowest_bits + codes.words).store(k.constant(u16[4 * codes.extra_words - codes.words], 0))
    for word, lanes in vectors(k, codes.words):
        fields = [
            nearest_int(_clipped((x + word + field * codes.words).load(lanes) * inverse, codes))
            for field in range(codes.fields)
        ]
        if codes.extra_words:
            (lowest_bits + word).store(_join(fields, 1))
            fields = [field >> 1 for field in fields]
        (words + word).store(_join(fields, width))
    for word, lanes in vectors(k, codes.extra_words):
        quarters = [(lowest_bits + word + quarter * codes.extra_words).load(lanes) for quarter in range(4)]
        (words + codes.words + word).store(_join(quarters, 4))
    return (scale.view(u32) >> 16).to(u16)


def _best_scale(k: Kernel, x: Pointer, codes: Codes) -> Value:
    """NaN if `x` has any, since mixing has then spread it over the last vector."""
    lanes = math.gcd(codes.padded, k.isa.lanes)
    lows, highs = k.variable(f32[lanes]), k.variable(f32[lanes])
    with k.loop(0, codes.padded, lanes) as channel:
        vector = (x + channel).load(lanes)
        lows.value, highs.value = minimum(lows.value, vector), maximum(highs.value, vector)
    low, high = lows.value.min(), highs.value.max()
    extreme = where(-low >= high, low, high)
    scales = [((extreme * (1 / reach)).view(i32) & -0x10000).view(f32) for reach in codes.reaches]
    if len(scales) == 1:
        return scales[0]
    trials = [(_inverse(scale), k.variable(f32[k.isa.lanes])) for scale in scales]
    for offset, count in vectors(k, codes.padded):
        for inverse, squares in trials:
            exact = padded((x + offset).load(count), k.isa.lanes) * inverse
            error = exact - rint(_clipped(exact, codes))
            squares.value = fma(error, error, squares.value)
    errors = [squares.value.sum() * scale * scale for (_, squares), scale in zip(trials, scales, strict=True)]
    best, least = scales[0], errors[0]
    for scale, error in zip(scales[1:], errors[1:], strict=True):
        best, least = where(error < least, scale, best), minimum(error, least)
    return best


def _inverse(scale: Value) -> Value:
    return where(abs(scale) > SMALLEST_SCALE, 1.0 / scale, 0.0)


def _clipped(x: Value, codes: Codes) -> Value:
    return clip(x, codes.lowest, -1 - codes.lowest)


def _join(fields: list[Value], width: int) -> Value:
    shifted = ((field & (1 << width) - 1) << width * index for index, field in enumerate(fields))
    return functools.reduce(operator.or_, shifted).to(u16)
