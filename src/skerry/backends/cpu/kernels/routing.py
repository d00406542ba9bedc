"""Choosing each token's experts, and sorting the choices so that every expert's tokens lie together."""

from skerry.backends.cpu.kernels.matmul import Group
from skerry.backends.cpu.kernels.pointwise import sigmoid
from skerry.backends.cpu.kernels.product import MAX_TOKENS
from skerry.backends.cpu.vector import (
    Kernel,
    Record,
    Value,
    Variable,
    address,
    exp,
    f32,
    i32,
    i64,
    integer,
    maximum,
    where,
)
from skerry.ops import ExpertGroups, Routing

_TAKEN = -(2**31)


class Route(Record):
    logits = address()
    logits_stride = integer()
    bias = address(f32)
    experts = address()
    experts_stride = integer()
    weights = address()
    weights_stride = integer()


def route(k: Kernel, routing: Routing, biased: bool) -> None:
    """One item is one token."""
    stage, token, experts = Route(k.pointer()), k.integer(), routing.experts
    logits = (stage.logits + token * stage.logits_stride).cast(f32).load(experts)
    chosen = (stage.experts + token * stage.experts_stride).cast(i32)
    weights = (stage.weights + token * stage.weights_stride).cast(f32)
    scores = k.scratch(f32, experts)
    if routing.scores == "sigmoid":
        scores.store(sigmoid(logits))
    else:
        powers = exp(logits - logits.max())
        scores.store(powers / powers.sum())
    # Scores can round to the same float where logits differ, so logits rank wherever that means the same.
    ranks = (
        scores.load(experts) + stage.bias.load(experts)
        if biased
        else scores.load(experts)
        if routing.groups
        else logits
    )
    candidates = Variable(_ordered(ranks))
    if routing.groups:
        candidates.value = where(_in_best_groups(k, ranks, routing.groups), candidates.value, _TAKEN)
    with k.loop(routing.active) as place:
        expert = _take_best(k, candidates)
        chosen[place], weights[place] = expert, scores[expert]
    shares = weights.load(routing.active)
    weights.store((shares / (shares.sum() + 1e-20) if routing.normalize else shares) * routing.scale)


def _ordered(ranks: Value) -> Value:
    """Integers in the floats' order, so that even NaN gives distinct experts that exist."""
    bits = ranks.view(i32)
    return maximum(bits ^ (bits >> 31 & 0x7FFFFFFF), _TAKEN + 1)


def _take_best(k: Kernel, candidates: Variable) -> Value:
    ranks = candidates.value
    numbers = k.constant(ranks.type, range(ranks.lanes))
    best = where(ranks.equals(ranks.max()), numbers, ranks.lanes).min()
    candidates.value = where(numbers.equals(best), _TAKEN, ranks)
    return best


def _in_best_groups(k: Kernel, ranks: Value, groups: ExpertGroups) -> Value:
    size, stored, totals = ranks.lanes // groups.count, k.scratch(f32, ranks.lanes), k.scratch(f32, groups.count)
    stored.store(ranks)
    with k.loop(groups.count) as group:
        members = stored + group * size
        candidates = Variable(_ordered(members.load(size)))
        best = [members[_take_best(k, candidates)] for _ in range(groups.best)]
        totals[group] = sum(best[1:], best[0])
    remaining = Variable(_ordered(totals.load(groups.count)))
    with k.loop(groups.kept):
        _take_best(k, remaining)
    return remaining.value.take([expert // size for expert in range(ranks.lanes)]).equals(_TAKEN)


class Sort(Record):
    tokens = address(i64)
    experts = address()
    experts_stride = integer()
    slots = address(i32)  # [tokens, active]: where each choice went
    slot_tokens = address(i32)
    groups = address()
    group_count = address(i64)
    slot_count = address(i64)


def most_groups(tokens: int, experts: int, active: int) -> int:
    return experts + tokens * active // MAX_TOKENS


def sort_by_expert(k: Kernel, experts: int, active: int) -> None:
    """A counting sort, as one item. An expert with many tokens gets several groups of about the same size."""
    stage = Sort(k.pointer())
    choices, slots, slot_tokens = stage.tokens[0] * active, stage.slots, stage.slot_tokens

    def chosen(choice: Value) -> Value:
        return (stage.experts + choice // active * stage.experts_stride).cast(i32)[choice % active]

    places = k.scratch(i64, experts)
    with k.loop(experts) as expert:
        places[expert] = 0
    with k.loop(choices) as choice:
        places[chosen(choice)] += 1
    first, groups = k.variable(i64), k.variable(i64)
    with k.loop(experts) as expert:
        left = Variable(places[expert])
        places[expert] = first.value
        with k.repeat():
            k.leave_if(left.value.equals(0))
            count = left.value // ((left.value + (MAX_TOKENS - 1)) // MAX_TOKENS)
            Group(stage.groups)[groups.value].write(expert=expert, first=first.value, count=count)
            groups.value += 1
            first.value += count
            left.value -= count
    with k.loop(choices) as choice:
        slot = places[chosen(choice)]
        places[chosen(choice)] = slot + 1
        slots[choice], slot_tokens[slot] = slot.to(i32), (choice // active).to(i32)
    stage.group_count[0], stage.slot_count[0] = groups.value, choices
