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
    exp,
    f32,
    i32,
    i64,
    integer,
    real,
)


class Group(Record):
    expert = integer()
    first = integer()  # output row
    count = integer()


class Part(Record):
    """One matrix of a fused product. Each has its own format, and so its own kernel and encoding of the input."""

    product = integer()
    matrices = address(i64)
    panels = integer()
    panel_bytes = integer()
    tiles = integer()
    bias = address(f32)  # [experts, panels * panel rows], or null
    scale = real()
    input = address()
    input_stride = integer()
    output = address()
    output_stride = integer()


class Matmul(Record):
    parts = address()
    panels = integer()  # items for each group
    groups = address()
    input_rows = address(i32)  # for each output row


def matmul(k: Kernel, gated: bool) -> None:
    """One item is one panel for one group. If gated, the output is silu(part 0) * part 1; else each has its own."""
    stage, item = Matmul(k.pointer()), k.integer()
    group, panel = Group(stage.groups)[item // stage.panels], Variable(item % stage.panels)
    index = k.variable(i64)
    with k.repeat():
        panels = Part(stage.parts)[index.value].panels
        k.leave_if(panel.value < panels)
        panel.value -= panels
        index.value += 1
    parts = [Part(stage.parts)[index.value + offset] for offset in range(1 + gated)]
    totals = [_multiply(k, stage, part, group, panel.value) for part in parts]
    rows, lanes = panel_rows(k.isa), k.isa.lanes
    scales, stride = [part.scale for part in parts], parts[0].output_stride
    output = parts[0].output + group.first * stride + panel.value * (4 * rows)
    with k.loop(group.count) as token:
        for row in range(0, rows, lanes):
            values = [
                (total + token * rows + row).load(lanes) * scale for total, scale in zip(totals, scales, strict=True)
            ]
            result = values[0] / (exp(-values[0]) + 1.0) * values[1] if gated else values[0]
            ((output + token * stride).cast(f32) + row).store(result)


def _multiply(k: Kernel, stage: Matmul, part: Part, group: Group, panel: Value) -> Pointer:
    rows = panel_rows(k.isa)
    inputs, totals = k.scratch(i64, MAX_TOKENS), k.scratch(f32, MAX_TOKENS * rows)
    count, input_rows, first, stride = group.count, stage.input_rows + group.first, part.input, part.input_stride
    with k.loop(count) as token:
        inputs[token] = (first + input_rows[token].to(i64) * stride).address
    k.call(part.product, part.matrices[group.expert] + panel * part.panel_bytes, part.tiles, inputs, count, totals)
    with k.when(part.bias.address.differs(0)):
        bias = (part.bias + (group.expert * part.panels + panel) * rows).load(rows)
        with k.loop(count) as token:
            (totals + token * rows).store((totals + token * rows).load(rows) + bias)
    return totals
