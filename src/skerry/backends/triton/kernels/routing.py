"""Choosing each token's experts, and listing each expert's tokens, without the host."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from skerry.ops import Routing

_LOWEST = tl.constexpr(-3e38)


class Assignment(NamedTuple):
    """Which expert takes each slot, where token t's slots are t * active and those after it."""

    experts: int
    choices: torch.Tensor  # int32 [tokens, active]
    members: torch.Tensor | None = None  # int32 [experts, slots]: the slots of each expert, where they are many
    counts: torch.Tensor | None = None  # int32 [experts]


@triton.jit
def _route(logits, choices, weights, EXPERTS: tl.constexpr, ACTIVE: tl.constexpr, BLOCK: tl.constexpr):
    token, expert = tl.program_id(0), tl.arange(0, BLOCK)
    logit = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, 0.0)
    # Even NaN must pick distinct experts that exist, since other kernels use them as addresses.
    logit = tl.where(logit > _LOWEST, logit, _LOWEST)
    rank = tl.full((BLOCK,), ACTIVE, tl.int32)
    left = tl.where(expert < EXPERTS, logit, -float("inf"))
    largest = tl.max(left)
    for place in tl.static_range(ACTIVE):
        best = tl.min(tl.where(left == tl.max(left), expert, BLOCK))
        rank = tl.where(expert == best, place, rank)
        left = tl.where(expert == best, -float("inf"), left)
    share = tl.exp(tl.where(rank < ACTIVE, logit - largest, -float("inf")))
    tl.store(choices + token * ACTIVE + rank, expert, rank < ACTIVE)
    tl.store(weights + token * ACTIVE + rank, share / tl.sum(share), rank < ACTIVE)


def route(logits: torch.Tensor, routing: Routing) -> tuple[torch.Tensor, torch.Tensor]:
    weights = logits.new_empty(len(logits), routing.active)
    choices = torch.empty_like(weights, dtype=torch.int32)
    block = triton.next_power_of_2(routing.experts)
    _route[(len(logits),)](logits, choices, weights, routing.experts, routing.active, block, num_warps=1)
    return choices, weights


@triton.jit(do_not_specialize=["slots"])
def _group(choices, members, counts, slots, BLOCK: tl.constexpr):
    expert, count = tl.program_id(0), tl.full((), 0, tl.int32)
    for first in range(0, slots, BLOCK):
        slot = first + tl.arange(0, BLOCK)
        mine = tl.load(choices + slot, slot < slots, -1) == expert
        tl.store(members + expert * slots + count + tl.cumsum(mine.to(tl.int32), 0) - 1, slot, mine)
        count += tl.sum(mine.to(tl.int32))
    tl.store(counts + expert, count)


def assign(choices: torch.Tensor, experts: int) -> Assignment:
    """Slots are grouped by expert once there are enough of them to share the reading of its weights."""
    slots = choices.numel()
    if slots <= 1.5 * experts:
        return Assignment(experts, choices)
    members, counts = choices.new_empty(experts, slots), choices.new_empty(experts)
    _group[(experts,)](choices, members, counts, slots, 2048, num_warps=8)
    return Assignment(experts, choices, members, counts)
