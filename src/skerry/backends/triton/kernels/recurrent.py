"""The convolution and the delta rule. Their states are float32 [slots, ...], and are updated in place."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from skerry.backends.triton.step import CHUNK_FIELDS, Step
from skerry.ops.recurrent import UNIT_EPSILON, Convolution, DeltaRule

_CHUNK_FIELDS = tl.constexpr(CHUNK_FIELDS)
_EPSILON = tl.constexpr(UNIT_EPSILON)
CHANNELS_AT_ONCE = 64
VALUES_AT_ONCE = 8


@triton.jit
def _own_chunk(chunks):
    """The program's chunk: its first token, its length, whether it continues a state, and its slot."""
    chunk = chunks + _CHUNK_FIELDS * tl.program_id(0)
    return tl.load(chunk).to(tl.int64), tl.load(chunk + 1), tl.load(chunk + 2) > 0, tl.load(chunk + 4).to(tl.int64)


@triton.jit
def _inputs(new, held, token, count, continues, inside, WIDTH: tl.constexpr):
    """Tokens before 0 come from the state, which ends at `held`."""
    fresh = tl.load(new + token * WIDTH, inside & (token >= 0) & (token < count), 0.0)
    return fresh + tl.load(held + token * WIDTH, inside & (token < 0) & continues, 0.0)


@triton.jit
def _convolve(
    x, taps, states, chunks, out,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, DILATION: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Programs are [chunks, runs of channels]. TOKENS is no less than the state's length."""
    HELD: tl.constexpr = (TAPS - 1) * DILATION
    first_token, count, continues, slot = _own_chunk(chunks)
    channel, offset = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :], tl.arange(0, TOKENS)[:, None]
    inside = channel < WIDTH
    new, held = x + first_token * WIDTH + channel, states + (slot + 1) * HELD * WIDTH + channel
    for first in range(0, count, TOKENS):
        token, total = first + offset, tl.full((TOKENS, CHANNELS), 0, tl.float32)
        for tap in tl.static_range(TAPS):
            inputs = _inputs(new, held, token - HELD + tap * DILATION, count, continues, inside, WIDTH)
            total += inputs * tl.load(taps + channel * TAPS + tap, inside, 0.0)
        tl.store(out + (first_token + token) * WIDTH + channel, total * tl.sigmoid(total), inside & (token < count))
    latest = _inputs(new, held, count - HELD + offset, count, continues, inside, WIDTH)
    tl.debug_barrier()  # other threads may still be reading the old state
    tl.store(held + (offset - HELD) * WIDTH, latest, inside & (offset < HELD))


def convolve(
    x: torch.Tensor, taps: torch.Tensor, states: torch.Tensor, step: Step, convolution: Convolution
) -> torch.Tensor:
    out, (held, width) = torch.empty_like(x), convolution.state.shape
    tokens = triton.next_power_of_2(max(held, 1 if step.shape.longest == 1 else 32))
    _convolve[step.shape.chunks, triton.cdiv(width, CHANNELS_AT_ONCE)](
        x, taps, states, step.chunks, out, width, convolution.taps, convolution.dilation, tokens, CHANNELS_AT_ONCE
    )
    return out


@triton.jit
def _delta_rule(
    inputs, strides, gates, states, chunks, out,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    TILED: tl.constexpr, BY_ROW: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Programs are [chunks, value heads, runs of the state's columns], and keep their part of it in registers."""
    queries, keys, values = inputs
    decays, strengths, rates, biases = gates
    first_token, count, continues, slot = _own_chunk(chunks)
    head, row, column = tl.program_id(1), tl.arange(0, ROWS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    real_row, real_column = row < KEY_SIZE, column < VALUE_SIZE
    key_at = (head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)) * KEY_SIZE + row
    value_at = head * VALUE_SIZE + column
    DECAYS: tl.constexpr = KEY_SIZE if BY_ROW else 1
    decay_at = head * DECAYS + row % DECAYS
    rate, bias = tl.load(rates + head), tl.load(biases + decay_at)

    held = states + ((slot * HEADS + head) * KEY_SIZE + row[:, None]) * VALUE_SIZE + column[None, :]
    inside = real_row[:, None] & real_column[None, :]
    state = tl.load(held, inside & continues, 0.0)
    for index in range(count):
        token = first_token + index
        query = tl.load(queries + token * strides[0] + key_at, real_row, 0.0)
        key = tl.load(keys + token * strides[1] + key_at, real_row, 0.0)
        value = tl.load(values + token * strides[2] + value_at, real_column, 0.0)
        decay = tl.load(decays + token * (HEADS * DECAYS) + decay_at) + bias
        share = tl.sigmoid(tl.load(strengths + token * HEADS + head))
        query *= tl.rsqrt((tl.sum(query * query) + _EPSILON) * KEY_SIZE)
        key *= tl.rsqrt(tl.sum(key * key) + _EPSILON)
        # Softplus. Where 1 + small would round most of `small` away, the logarithm's series stands in.
        small = tl.exp(-tl.abs(decay))
        length = tl.maximum(decay, 0) + tl.where(small < 4e-3, small - small * small / 2, tl.log(1 + small))
        state *= tl.exp(rate * length)[:, None]
        state += key[:, None] * (share * (value - tl.sum(key[:, None] * state, 0)))[None, :]
        tl.store(out + token * (HEADS * VALUE_SIZE) + value_at, tl.sum(query[:, None] * state, 0), real_column)
    tl.store(held, state, inside)


def delta_rule(
    inputs: Sequence[torch.Tensor], gates: tuple[torch.Tensor, ...], states: torch.Tensor, step: Step, rule: DeltaRule
) -> torch.Tensor:
    """`gates` is the decays, the strengths, the rates and the decays' biases."""
    heads, key_size, value_size = rule.state.shape
    parts = tuple(inputs[0].split(list(rule.widths), 1) if len(inputs) == 1 else inputs)
    out = parts[0].new_empty(len(parts[0]), heads * value_size)
    _delta_rule[step.shape.chunks, heads, triton.cdiv(value_size, VALUES_AT_ONCE)](
        parts, tuple(part.stride(0) for part in parts), gates, states, step.chunks, out,
        heads, rule.key_heads, key_size, value_size, rule.tiled, rule.decays_by_row,
        triton.next_power_of_2(key_size), VALUES_AT_ONCE, num_warps=1,
    )  # fmt: skip
    return out
