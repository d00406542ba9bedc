"""Kernels in which one program holds one token's whole row."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class Sum(NamedTuple):
    """base + scale * the sum of weights * terms"""

    terms: torch.Tensor  # [tokens, terms, width]
    weights: torch.Tensor | None = None  # [tokens, terms]
    base: torch.Tensor | None = None
    scale: float = 1.0


class Gain(NamedTuple):
    """A `Norm` on the device."""

    weight: torch.Tensor
    epsilon: float


def block_and_warps(width: int) -> tuple[int, int]:
    block = triton.next_power_of_2(width)
    return block, min(16, max(1, block // 128))


@triton.jit
def _add_and_norm(
    parts, total, gain, normed, TERMS: tl.constexpr, RUNS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = column < WIDTH
    x = tl.full((BLOCK,), 0, tl.float32)
    for index in tl.static_range(TERMS):
        term = tl.load(parts.terms + (token * TERMS + index) * WIDTH + column, inside, 0.0)
        x += term if parts.weights is None else term * tl.load(parts.weights + token * TERMS + index)
    x *= parts.scale
    if parts.base is not None:
        x += tl.load(parts.base + token * WIDTH + column, inside, 0.0)
    if gain is not None:
        weight = tl.load(gain.weight + token % RUNS * WIDTH + column, inside, 0.0)
        y = x * weight * tl.rsqrt(tl.sum(x * x) / WIDTH + gain.epsilon)
        tl.store(normed + token * WIDTH + column, y, inside)
    tl.store(total + token * WIDTH + column, x, inside)


def add_and_norm(parts: Sum, gain: Gain | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """The sum, and the sum after the norm if there is one. A gain that is wider than a row serves rows in turn."""
    tokens, terms, width = parts.terms.shape
    total = parts.terms.new_empty(tokens, width)
    normed = total if gain is None else torch.empty_like(total)
    block, warps = block_and_warps(width)
    runs = gain.weight.numel() // width if gain else 1
    _add_and_norm[(tokens,)](parts, total, gain, normed, terms, runs, width, block, num_warps=warps)
    return total, normed


@triton.jit
def _gate(x, gates, out, TIMES_INPUT: tl.constexpr, RUN: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = token * WIDTH + column, column < WIDTH
    logit = tl.load(gates + token * (WIDTH // RUN) + column // RUN, inside, 0.0)
    factor = logit * tl.sigmoid(logit) if TIMES_INPUT else tl.sigmoid(logit)
    tl.store(out + at, tl.load(x + at, inside, 0.0) * factor, inside)


def gate(x: torch.Tensor, gates: torch.Tensor, times_input: bool) -> torch.Tensor:
    """x * sigmoid(gates), or x * gates * sigmoid(gates)"""
    out, width = torch.empty_like(x), x.shape[1]
    block, warps = block_and_warps(width)
    _gate[(len(x),)](x, gates, out, times_input, width // gates.shape[1], width, block, num_warps=warps)
    return out


@triton.jit
def fit_halves(x):
    """Float16 and a float32 scale for each row, whose product is x. A row's largest value becomes 2^14."""
    scale = tl.maximum(tl.max(tl.abs(x), 1), 1e-30) * 2.0**-14
    return (x * (1 / scale)[:, None]).to(tl.float16), scale


@triton.jit
def _to_halves(x, halves, scales, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token, column = tl.program_id(0).to(tl.int64) + tl.arange(0, 1), tl.arange(0, BLOCK)[None, :]
    at = token[:, None] * WIDTH + column
    fitted, scale = fit_halves(tl.load(x + at, column < WIDTH, 0.0))
    tl.store(halves + at, fitted, column < WIDTH)
    tl.store(scales + token, scale)


def to_halves(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    halves, scales = torch.empty_like(x, dtype=torch.float16), x.new_empty(len(x))
    block, warps = block_and_warps(x.shape[1])
    _to_halves[(len(x),)](x, halves, scales, x.shape[1], block, num_warps=max(1, warps // 4))
    return halves, scales
