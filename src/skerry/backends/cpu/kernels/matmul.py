"""The stage around the product: which panel meets which tokens, and what becomes of the totals.

Linear layers and routed experts are the same stage. Its tokens come in groups that each name an expert (0 for a
linear layer), and its weights are reached through a table with a pointer for each expert.
"""

from skerry.backends.cpu.kernels.product import MAX_TOKENS
from skerry.backends.cpu.kernels.tiles import panel_rows
from skerry.backends.cpu.vector import (
    Kernel,
    Pointer,
    Record,
    Value,
    Variable,
    address,
    clip,
    exp,
    f32,
    i32,
    i64,
    integer,
    minimum,
    real,
)
from skerry.ops import Activation


class Group(Record):
    expert = integer()
    first = integer()  # output row
    count = integer()


class Variant(Record):
    """What follows from a format: its kernel, and its encoding of the input."""

    product = integer()
    panel_bytes = integer()
    tiles = integer()
    input = address()
    input_stride = integer()
    input_rows = address(i32)  # for each output row


class Part(Record):
    """One weight of a fused product."""

    matrices = address(i64)
    variants = address()
    variant_of = address(i32)  # for each expert
    panels = integer()
    bias = address(f32)  # [experts, panels * panel rows], or null
    scale = real()
    output = address()
    output_stride = integer()


class Matmul(Record):
    parts = address()
    panels = integer()  # items for each group
    groups = address()  # with one to spare, of any expert, for the last item to prefetch


class _Item:
    """Items run through a group's parts, and through each part's panels."""

    def __init__(self, k: Kernel, stage: Matmul, item: Value) -> None:
        self.group = Group(stage.groups)[item // stage.panels]
        index, panel = k.variable(i64), Variable(item % stage.panels)
        with k.repeat():
            panels = Part(stage.parts)[index.value].panels
            k.leave_if(panel.value < panels)
            panel.value -= panels
            index.value += 1
        self.part, self.panel = Part(stage.parts)[index.value], panel.value

    def variant(self, part: Part) -> Variant:
        return Variant(part.variants)[part.variant_of[self.group.expert].to(i64)]

    def weights(self, part: Part) -> Value:
        return part.matrices[self.group.expert] + self.panel * self.variant(part).panel_bytes


def matmul(k: Kernel, gated: Activation | None) -> None:
    """One item is one panel for one group. If gated, parts 0 and 1 are gate and up, with one output."""
    stage, index = Matmul(k.pointer()), k.integer()
    item, following = _Item(k, stage, index), _Item(k, stage, index + 1)
    parts = [item.part[offset] for offset in range(2 if gated else 1)]
    upcoming = [*(item.weights(part) for part in parts[1:]), following.weights(following.part)]
    rows, lanes = panel_rows(k.isa), k.isa.lanes
    scales, stride = [part.scale for part in parts], item.part.output_stride
    output = item.part.output + item.group.first * stride + item.panel * (4 * rows)
    for line in range(0, 4 * rows, 64):  # a store that waits for another core's copy stalls the reads behind it
        (output + line).prefetch(write=True)
    totals = [_multiply(k, item, *pair) for pair in zip(parts, upcoming, strict=True)]
    with k.loop(item.group.count) as token:
        for row in range(0, rows, lanes):
            values = [
                (total + token * rows + row).load(lanes) * scale for total, scale in zip(totals, scales, strict=True)
            ]
            result = _activate(gated, *values) if gated else values[0]
            ((output + token * stride).cast(f32) + row).store(result)


def _activate(activation: Activation, gate: Value, up: Value) -> Value:
    if activation.limit is not None:
        gate, up = minimum(activation.limit, gate), clip(up, -activation.limit, activation.limit)
    return (
        gate / (exp(gate * -activation.sharpness) + 1.0) * (up + activation.up_offset if activation.up_offset else up)
    )


def _multiply(k: Kernel, item: _Item, part: Part, upcoming: Value) -> Pointer:
    rows, group, variant = panel_rows(k.isa), item.group, item.variant(part)
    inputs, totals = k.scratch(i64, MAX_TOKENS), k.scratch(f32, MAX_TOKENS * rows)
    count, input_rows, first, stride = (
        group.count,
        variant.input_rows + group.first,
        variant.input,
        variant.input_stride,
    )
    with k.loop(count) as token:
        inputs[token] = (first + input_rows[token].to(i64) * stride).address
    k.call(variant.product, item.weights(part), variant.tiles, inputs, count, totals, upcoming)
    with k.when(part.bias.address.differs(0)):
        bias = (part.bias + (group.expert * part.panels + item.panel) * rows).load(rows)
        with k.loop(count) as token:
            (totals + token * rows).store((totals + token * rows).load(rows) + bias)
    return totals
