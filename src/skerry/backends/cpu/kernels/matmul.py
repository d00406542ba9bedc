"""The stage around the product: which panel meets which tokens, and what becomes of the totals.

Linear layers and routed experts are the same stage. Its tokens come in groups that each name an expert (0 for a
linear layer), and its weights are reached through a table with a pointer for each expert.
"""

from skerry.backends.cpu.kernels.product import MAX_TOKENS
from skerry.backends.cpu.kernels.tiles import panel_rows
from skerry.backends.cpu.vector import (
    LINE_BYTES,
    LOG2_E,
    Kernel,
    Pointer,
    Record,
    Strided,
    Value,
    Variable,
    address,
    clip,
    exp2,
    f32,
    i32,
    i64,
    integer,
    minimum,
    real,
    strided,
    u8,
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
    input = strided(u8)
    input_rows = address(i32)  # for each output row


class Part(Record):
    """One weight of a fused product."""

    matrices = address(i64)
    variants = address()
    variant_of = address(i32)  # for each expert
    panels = integer()
    bias = address(f32)  # [experts, panels * panel rows], or null
    scale = real()
    output = strided(f32)


class Matmul(Record):
    parts = address()
    panels = integer()  # items for each group
    groups = address()  # with one to spare, of any expert, for the last item to prefetch
    group_count = address(i64)
    nodes = address(i64)  # of memory


def _group_and_panel(k: Kernel, stage: Matmul, item: Value) -> tuple[Variable, Variable]:
    """Each memory node holds a slice of every expert's panels. Items run node by node, as the threads' shares do."""
    panels, nodes = stage.panels, stage.nodes[0]
    group, panel = Variable(item // panels), Variable(item % panels)
    with k.when(nodes > 1):
        groups = stage.group_count[0]
        within = minimum(item, groups * panels - 1)
        node = ((within // groups + 1) * nodes - 1) // panels
        first, stop = panels * node // nodes, panels * (node + 1) // nodes
        rest = within - first * groups
        group.value, panel.value = rest // (stop - first), first + rest % (stop - first)
    return group, panel


class _Item:
    """Items run through a group's parts, and through each part's panels."""

    def __init__(self, k: Kernel, stage: Matmul, item: Value) -> None:
        group, panel = _group_and_panel(k, stage, item)
        self.group, index = Group(stage.groups)[group.value], k.variable(i64)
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
    rows, lanes, count = panel_rows(k.isa), k.isa.lanes, item.group.count
    all_rows = item.part.output
    output = all_rows[item.group.first] + item.panel * rows
    # A store that waits for another core's copy stalls the reads behind it.
    for line in range(0, rows, LINE_BYTES // 4):
        (output + line).prefetch(write=True)
    # The last part's totals go straight to the output, where the stores' misses overlap with its arithmetic.
    places = [Strided(output, all_rows.stride)]
    if gated:
        places.insert(0, Strided(k.scratch(f32, MAX_TOKENS * rows), k.constant(i64, 4 * rows)))
    for part, place, weights in zip(parts, places, upcoming, strict=True):
        _multiply(k, item, part, place, weights)
    scales = [part.scale for part in parts]
    if not gated:
        with k.when(scales[0].equals(1.0)):
            k.give()
    with k.loop(count) as token:
        for row in range(0, rows, lanes):
            totals = [place[token] + row for place in places]
            values = [total.load(lanes) * scale for total, scale in zip(totals, scales, strict=True)]
            totals[-1].store(_activate(gated, *values) if gated else values[0])


def locate_weights(k: Kernel) -> None:
    """See `Stage.locate`."""
    item, size = _Item(k, Matmul(k.pointer()), k.integer()), k.pointer(i64)
    size[0] = item.variant(item.part).panel_bytes
    k.give(item.weights(item.part))


def _activate(activation: Activation, gate: Value, up: Value) -> Value:
    if activation.limit is not None:
        gate, up = minimum(activation.limit, gate), clip(up, -activation.limit, activation.limit)
    sigmoid_inverse = exp2(gate * (-activation.sharpness * LOG2_E)) + 1.0
    return gate / sigmoid_inverse * (up + activation.up_offset if activation.up_offset else up)


def _multiply(k: Kernel, item: _Item, part: Part, place: Strided, upcoming: Value) -> None:
    """`place` has a row for each token's totals."""
    rows, group, variant = panel_rows(k.isa), item.group, item.variant(part)
    inputs, outputs = k.scratch(i64, MAX_TOKENS), k.scratch(i64, MAX_TOKENS)
    count, input_rows, encoded = group.count, variant.input_rows + group.first, variant.input
    with k.loop(count) as token:
        inputs[token] = encoded[input_rows[token]].address
        outputs[token] = place[token].address
    k.call(variant.product, item.weights(part), variant.tiles, inputs, count, outputs, upcoming)
    with k.when(part.bias.address.differs(0)):
        bias = (part.bias + (group.expert * part.panels + item.panel) * rows).load(rows)
        with k.loop(count) as token:
            totals = Pointer.at(outputs[token], f32)
            totals.store(totals.load(rows) + bias)
