"""Choosing each token's experts, and listing each expert's tokens, without the host."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from skerry.ops import Routing

_LOWEST = tl.constexpr(-1e38)
_DROPPED = tl.constexpr(-2e38)


class Assignment(NamedTuple):
    """Which expert takes each slot, where token t's slots are t * active and those after it."""

    experts: int
    choices: torch.Tensor  # int32 [tokens, active]
    members: torch.Tensor | None = None  # int32 [experts, slots]: the slots of each expert, where they are many
    counts: torch.Tensor | None = None  # int32 [experts]


@triton.jit
def _in_kept_groups(merit, expert, SIZE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr, BEST: tl.constexpr):
    group = tl.arange(0, GROUPS)
    member = (expert // SIZE)[None, :] == group[:, None]
    merits = tl.where(member, merit[None, :], -float("inf"))
    total = tl.max(merits, 1)
    if BEST == 2:
        first = tl.min(tl.where(merits == total[:, None], expert[None, :], expert.shape[0]), 1)
        total += tl.max(tl.where(expert[None, :] == first[:, None], -float("inf"), merits), 1)
    ahead = (total[None, :] > total[:, None]) | (total[None, :] == total[:, None]) & (group[None, :] < group[:, None])
    kept = tl.sum(ahead.to(tl.int32), 1) < KEPT
    return tl.max((member & kept[:, None]).to(tl.int32), 0) > 0


@triton.jit
def _route(
    logits, bias, choices, weights, scale, EXPERTS: tl.constexpr, ACTIVE: tl.constexpr, SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr, GROUP_SIZE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr, BEST: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    token, expert = tl.program_id(0), tl.arange(0, BLOCK)
    real = expert < EXPERTS
    logit = tl.load(logits + token * EXPERTS + expert, real, -float("inf"))
    if SIGMOID:
        score = tl.sigmoid(logit)
    else:
        score = tl.exp(logit - tl.max(tl.where(logit > _LOWEST, logit, _LOWEST)))
        score /= tl.sum(score)
    merit = score if KEPT > 0 else logit
    if bias is not None:
        merit = score + tl.load(bias + expert, real, 0.0)
    # Even NaN must pick distinct experts that exist, since other kernels use them as addresses.
    merit = tl.where(real, tl.where(merit > _LOWEST, merit, _LOWEST), -float("inf"))
    if KEPT > 0:
        merit = tl.where(_in_kept_groups(merit, expert, GROUP_SIZE, GROUPS, KEPT, BEST) | ~real, merit, _DROPPED)
    rank = tl.full((BLOCK,), ACTIVE, tl.int32)
    for place in tl.static_range(ACTIVE):
        best = tl.min(tl.where(merit == tl.max(merit), expert, BLOCK))
        rank = tl.where(expert == best, place, rank)
        merit = tl.where(expert == best, -float("inf"), merit)
    if NORMALIZE:
        score /= tl.sum(tl.where(rank < ACTIVE, score, 0.0)) + 1e-20
    tl.store(choices + token * ACTIVE + rank, expert, rank < ACTIVE)
    tl.store(weights + token * ACTIVE + rank, score * scale, rank < ACTIVE)


def route(logits: torch.Tensor, routing: Routing, bias: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    weights = logits.new_empty(len(logits), routing.active)
    choices = torch.empty_like(weights, dtype=torch.int32)
    groups = routing.groups
    count, kept, best = (groups.count, groups.kept, groups.best) if groups else (1, 0, 0)
    _route[(len(logits),)](
        logits, bias, choices, weights, float(routing.scale), routing.experts, routing.active,
        routing.scores == "sigmoid", routing.normalize, routing.experts // count, triton.next_power_of_2(count),
        kept, best, triton.next_power_of_2(routing.experts), num_warps=1,
    )  # fmt: skip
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


def assign(choices: torch.Tensor, experts: int, among: int = 0) -> Assignment:
    """Slots are grouped by expert once there are enough of them to share the reading of its weights.

    `among` is how many experts the choices were made from, if only some of them are here.
    """
    slots = choices.numel()
    if slots <= 1.5 * (among or experts):
        return Assignment(experts, choices)
    members, counts = choices.new_empty(experts, slots), choices.new_empty(experts)
    _group[(experts,)](choices, members, counts, slots, 2048, num_warps=8)
    return Assignment(experts, choices, members, counts)
