"""A counting sort of the tokens' choices, so that every expert's tokens lie together, in the order of the step.

An item of either stage is one bundle of tokens.
"""

from collections.abc import Iterator

from skerry.backends.cpu.kernels.matmul import Group
from skerry.backends.cpu.kernels.product import MAX_TOKENS
from skerry.backends.cpu.kernels.tiles import round_up
from skerry.backends.cpu.vector import (
    LINE_BYTES,
    Kernel,
    Pointer,
    Record,
    Value,
    Variable,
    address,
    i32,
    i64,
    strided,
    where,
)

_LINE = LINE_BYTES // 4  # int32s


class Sort(Record):
    bundles = address()  # a `Group` for each
    bundle_count = address(i64)
    token_rows = address(i32)  # the row of each token that is sorted
    experts = strided(i32)
    tallies = address(i32)  # [bundles, tally_width]: how many tokens chose each expert
    slots = address(i32)  # [rows, active]: where each choice went
    slot_tokens = address(i32)
    groups = address()
    group_count = address(i64)
    slot_count = address(i64)


def tally_width(experts: int) -> int:
    return round_up(experts, _LINE)


def most_groups(tokens: int, experts: int, active: int) -> int:
    return experts + tokens * active // MAX_TOKENS


def _choices(k: Kernel, stage: Sort, item: Value, active: int) -> Iterator[tuple[Value, Value, Value]]:
    """Generate a body for the row, the rank and the expert of each choice in a bundle."""
    bundle, rows, experts = Group(stage.bundles)[item], stage.token_rows, stage.experts
    with k.loop(bundle.first, bundle.first + bundle.count) as token:
        row = rows[token].to(i64)
        with k.loop(active) as rank:
            yield row, rank, experts[row][rank]


def tally_choices(k: Kernel, experts: int, active: int) -> None:
    stage, item = Sort(k.pointer()), k.integer()
    tally = stage.tallies + item * tally_width(experts)
    with k.loop(0, experts, _LINE) as first:
        (tally + first).store(k.constant(i32[_LINE], 0))
    for _, _, expert in _choices(k, stage, item, active):
        tally[expert] += 1


def sort_by_expert(k: Kernel, experts: int, active: int) -> None:
    """Each item works out for itself where its choices go. The first also writes the groups."""
    stage, item, width = Sort(k.pointer()), k.integer(), tally_width(experts)
    totals, places, start = k.scratch(i32, width), k.scratch(i32, width), k.variable(i32)
    with k.loop(0, experts, _LINE) as first:
        total, earlier = k.variable(i32[_LINE]), k.variable(i32[_LINE])
        with k.loop(stage.bundle_count[0]) as bundle:
            earlier.value = where(bundle.equals(item), total.value, earlier.value)
            total.value += (stage.tallies + bundle * width + first).load(_LINE)
        ends = _running_sums(k, total.value) + start.value
        (totals + first).store(total.value)
        (places + first).store(ends - total.value + earlier.value)
        start.value = ends[-1]
    with k.when(item.equals(0)):
        _write_groups(k, stage, totals, experts)
    slots, slot_tokens = stage.slots, stage.slot_tokens
    for row, rank, expert in _choices(k, stage, item, active):
        slot = places[expert]
        places[expert] = slot + 1
        slots[row * active + rank], slot_tokens[slot] = slot, row.to(i32)


def _running_sums(k: Kernel, x: Value) -> Value:
    for shift in (1 << bit for bit in range(x.lanes.bit_length() - 1)):
        x += x.take([lane - shift if lane >= shift else x.lanes for lane in range(x.lanes)], k.constant(x.type, 0))
    return x


def _write_groups(k: Kernel, stage: Sort, totals: Pointer, experts: int) -> None:
    """An expert with many tokens gets several groups of about the same size."""
    first, groups = k.variable(i64), k.variable(i64)
    with k.loop(experts) as expert:
        left = Variable(totals[expert].to(i64))
        with k.repeat():
            k.leave_if(left.value.equals(0))
            count = left.value // ((left.value + (MAX_TOKENS - 1)) // MAX_TOKENS)
            Group(stage.groups)[groups.value].write(expert=expert, first=first.value, count=count)
            groups.value += 1
            first.value += count
            left.value -= count
    stage.group_count[0], stage.slot_count[0] = groups.value, first.value
