"""Choosing each token's experts, and sorting the choices so that every expert's tokens lie together."""

from skerry.backends.cpu.kernels.matmul import Group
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

_TAKEN = -(2**31)


class Route(Record):
    logits = address()
    logits_stride = integer()
    experts = address()
    experts_stride = integer()
    weights = address()
    weights_stride = integer()


def route(k: Kernel, experts: int, active: int) -> None:
    """One item is one token."""
    stage, token = Route(k.pointer()), k.integer()
    logits = (stage.logits + token * stage.logits_stride).cast(f32)
    chosen = (stage.experts + token * stage.experts_stride).cast(i32)
    weights = (stage.weights + token * stage.weights_stride).cast(f32)
    # Ranked as integers, so that even NaN gives distinct experts that exist.
    bits = logits.load(experts).view(i32)
    ranks = Variable(maximum(bits ^ (bits >> 31 & 0x7FFFFFFF), _TAKEN + 1))
    numbers = k.constant(i32[experts], range(experts))
    with k.loop(active) as place:
        expert = where(ranks.value.equals(ranks.value.max()), numbers, experts).min()
        ranks.value = where(numbers.equals(expert), _TAKEN, ranks.value)
        chosen[place], weights[place] = expert, logits[expert]
    shares = exp(weights.load(active) - weights[0])
    weights.store(shares / shares.sum())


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
