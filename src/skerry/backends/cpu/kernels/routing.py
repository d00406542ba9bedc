"""Choosing each token's experts."""

import math

from skerry.backends.cpu.kernels.loops import copy, fill, padded, vectors
from skerry.backends.cpu.kernels.pointwise import sigmoid
from skerry.backends.cpu.vector import (
    Kernel,
    Pointer,
    Record,
    Value,
    address,
    exp,
    f32,
    i32,
    maximum,
    minimum,
    strided,
    where,
)
from skerry.ops import ExpertGroups, Routing

_TAKEN = -(2**31)


class Route(Record):
    logits = strided(f32)
    bias = address(f32)
    experts = strided(i32)
    weights = strided(f32)


def route(k: Kernel, routing: Routing, biased: bool) -> None:
    """One item is one token."""
    stage, token, experts = Route(k.pointer()), k.integer(), routing.experts
    logits, chosen, weights = stage.logits[token], stage.experts[token], stage.weights[token]
    scores, ranks = k.scratch(f32, experts), k.scratch(i32, experts)
    if routing.scores == "sigmoid":
        for first, lanes in vectors(k, experts):
            (scores + first).store(sigmoid((logits + first).load(lanes)))
    else:
        _softmax(k, logits, scores, experts)
    # Scores can round to the same float where logits differ, so logits rank wherever that means the same.
    ranked = scores if biased or routing.groups else logits
    for first, lanes in vectors(k, experts):
        rank = (ranked + first).load(lanes)
        (ranks + first).store(_rank_of(rank + (stage.bias + first).load(lanes) if biased else rank))
    if routing.groups:
        _drop_worst_groups(k, ranks, experts, routing.groups)
    with k.loop(routing.active) as place:
        expert = _best(k, ranks, experts)
        chosen[place], weights[place], ranks[expert] = expert, scores[expert], _TAKEN
    shares = weights.load(routing.active)
    weights.store((shares / (shares.sum() + 1e-20) if routing.normalize else shares) * routing.scale)


def _softmax(k: Kernel, logits: Pointer, scores: Pointer, count: int) -> None:
    largest, sums = _largest(k, logits, count, -math.inf), k.variable(f32[k.isa.lanes])
    for first, lanes in vectors(k, count):
        powers = exp((logits + first).load(lanes) - largest)
        (scores + first).store(powers)
        sums.value += padded(powers, k.isa.lanes)
    total = sums.value.sum()
    for first, lanes in vectors(k, count):
        (scores + first).store((scores + first).load(lanes) / total)


def _rank_of(x: Value) -> Value:
    """Integers in the floats' order and above _TAKEN, so that even NaN gives distinct experts that exist."""
    return maximum(_flip_negatives(x.view(i32)), _TAKEN + 1)


def _flip_negatives(bits: Value) -> Value:
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


def _largest(k: Kernel, numbers: Pointer, count: int, floor: float) -> Value:
    largest = k.variable(numbers.element[k.isa.lanes], floor)
    for first, lanes in vectors(k, count):
        largest.value = maximum(largest.value, padded((numbers + first).load(lanes), k.isa.lanes, floor))
    return largest.value.max()


def _best(k: Kernel, ranks: Pointer, count: int) -> Value:
    """The place of the first of the highest."""
    highest, best = _largest(k, ranks, count, _TAKEN), k.variable(i32[k.isa.lanes], count)
    for first, lanes in vectors(k, count):
        places = k.constant(i32[lanes], range(lanes)) + (first if isinstance(first, int) else first.to(i32))
        found = where((ranks + first).load(lanes).equals(highest), places, count)
        best.value = minimum(best.value, padded(found, k.isa.lanes, count))
    return best.value.min()


def _drop_worst_groups(k: Kernel, ranks: Pointer, experts: int, groups: ExpertGroups) -> None:
    size = experts // groups.count
    members, group_ranks = k.scratch(i32, size), k.scratch(i32, groups.count)
    with k.loop(groups.count) as group:
        copy(k, ranks + group * size, members, size)
        total = k.constant(f32, 0)
        for _ in range(groups.best):
            best = _best(k, members, size)
            total += _flip_negatives(members[best]).view(f32)
            members[best] = _TAKEN
        group_ranks[group] = _rank_of(total)
    with k.loop(groups.kept):
        group_ranks[_best(k, group_ranks, groups.count)] = _TAKEN
    with k.loop(groups.count) as group, k.when(group_ranks[group].differs(_TAKEN)):
        fill(k, ranks + group * size, size, _TAKEN)
