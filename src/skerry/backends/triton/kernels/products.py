"""Products of packed matrices and activations, for dense layers and for experts.

A *slot* is one row of the result: a token, or one of a token's experts. Few slots are multiplied one at a time in
float32. Many go through the tensor cores in float16, with each token scaled so that it cannot overflow.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from skerry.backends.triton.kernels.decoding import UNIT, decode, decode_tile, fetch, shortfall
from skerry.backends.triton.kernels.inputs import is_particular, prepare
from skerry.backends.triton.kernels.routing import Assignment
from skerry.backends.triton.kernels.rows import to_halves
from skerry.backends.triton.packing import Packed
from skerry.backends.triton.tiles import dense_tile, grouped_tile, vector_tile
from skerry.ops import Activation


class Projection(NamedTuple):
    """A `Linear` on the device."""

    packed: Packed
    bias: torch.Tensor | None
    scale: float


class Operand(NamedTuple):
    x: torch.Tensor
    scales: torch.Tensor | None = None  # of the rows, if they are float16


@triton.jit
def _times_vector(packed, row, x, UNITS: tl.constexpr):
    L: tl.constexpr = packed.layout.value
    total = tl.full((row.shape[0], UNITS, 4), 0, tl.float32)
    for first in range(0, L.units, UNITS):
        quads = decode(fetch(packed, row[:, None], first + tl.arange(0, UNITS)[None, :]), L)
        for quad in tl.static_range(8):
            column = (first + tl.arange(0, UNITS)[None, :, None]) * UNIT + 4 * quad + tl.arange(0, 4)[None, None, :]
            if L.columns < (L.units + UNITS - 1) // UNITS * UNITS * UNIT:
                total += quads[quad].reshape(total.shape) * tl.load(x + column, column < L.columns, 0.0)
            else:
                total += quads[quad].reshape(total.shape) * tl.load(x + column)
    return tl.sum(tl.sum(total, 2), 1)[:, None] * shortfall(L)


@triton.jit
def _times_matrix(packed, row, x, UNITS: tl.constexpr):
    L: tl.constexpr = packed.layout.value
    total = tl.full((row.shape[0], x.shape[0]), 0, tl.float32)
    for first in range(0, L.units, UNITS):
        weights = decode_tile(packed, row[:, None], first + tl.arange(0, UNITS)[None, :])
        column = first * UNIT + tl.arange(0, UNITS * UNIT)[:, None]
        total = tl.dot(weights.to(tl.float16), tl.load(x[None, :] + column, column < L.columns, 0.0), total)
    return total


@triton.jit
def _project(projection, expert, row, operand, token, UNITS: tl.constexpr):
    """[rows, slots]. Rows and units past the matrix's edge wrap round, which spares the weights' loads a mask."""
    L: tl.constexpr = projection.packed.layout.value
    stacked = expert * L.padded_rows + row % L.padded_rows
    if operand.scales is None:
        y = _times_vector(projection.packed, stacked, operand.x + token * L.columns, UNITS)
    else:
        y = _times_matrix(projection.packed, stacked, operand.x + token.to(tl.int64) * L.columns, UNITS)
        y *= tl.load(operand.scales + token)[None, :]
    if projection.bias is not None:
        y += tl.load(projection.bias + expert * L.rows + row, row < L.rows)[:, None]
    return y * projection.scale


@triton.jit
def _activate(gate, up, ACTIVATION: tl.constexpr):
    if ACTIVATION.limit is not None:
        gate, up = tl.minimum(gate, ACTIVATION.limit), tl.minimum(tl.maximum(up, -ACTIVATION.limit), ACTIVATION.limit)
    return gate * tl.sigmoid(gate * ACTIVATION.sharpness) * (up + ACTIVATION.up_offset)


@triton.jit(do_not_specialize=["slots"])
def _products(
    projections, outs, operands, slots, choices, members, counts, ACTIVATION: tl.constexpr,
    SLOTS_PER_TOKEN: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr, UNITS: tl.constexpr,
):  # fmt: skip
    """Programs are [the row tiles of every projection, slot tiles, experts if slots are grouped by expert]."""
    tile, expert, count = tl.program_id(0), tl.program_id(2), slots
    if counts is not None:
        count = tl.load(counts + expert)
    for part in tl.static_range(len(outs)):
        if (tile >= 0) & (tile * ROWS < projections[part].packed.layout.value.rows):
            row = tl.multiple_of(tile * ROWS, ROWS) + tl.arange(0, ROWS)
            for first in range(tl.program_id(1) * SLOTS, count, tl.num_programs(1) * SLOTS):
                place = first + tl.arange(0, SLOTS)
                if members is not None:
                    slot = tl.load(members + expert * slots + place, place < count, 0)
                else:
                    slot = tl.where(place < count, place, 0)
                token = (first if SLOTS == 1 else slot) // SLOTS_PER_TOKEN
                chosen = expert if choices is None else tl.load(choices + first)
                y = _project(projections[part], chosen, row, operands[part], token, UNITS)
                if ACTIVATION is not None:
                    y = _activate(y, _project(projections[1], chosen, row, operands[1], token, UNITS), ACTIVATION)
                rows = projections[part].packed.layout.value.rows
                out = outs[part] + slot.to(tl.int64)[None, :] * rows + row[:, None]
                tl.store(out, y, (row < rows)[:, None] & (place < count)[None, :])
        tile -= (projections[part].packed.layout.value.rows + ROWS - 1) // ROWS


def multiply(
    x: torch.Tensor,
    projections: Sequence[Projection],
    processors: int,
    assignment: Assignment | None = None,
    activation: Activation | None = None,
) -> tuple[torch.Tensor, ...]:
    """One launch for each projection of `x`, or for the activation of the first and the second.

    With an assignment there is a result row for each slot, and `x` has a row for each token or for each slot.
    """
    layouts = [projection.packed.layout.value for projection in projections]
    gated = activation is not None
    heights = [layout.rows for layout in layouts[: 1 if gated else None]]
    experts, choices, members, counts = assignment or (1, None, None, None)
    slots, grouped = len(x) if choices is None else choices.numel(), members is not None
    outs = tuple(x.new_empty(slots, rows) for rows in heights)
    if not slots:
        return outs
    if grouped:
        tile = grouped_tile(layouts, slots / experts, gated)
    elif assignment:
        tile = vector_tile(layouts, slots * sum(heights), processors)
    else:
        tile = dense_tile(layouts, slots, gated, processors)
    particular = any(is_particular(projection.packed) for projection in projections)
    inputs = [prepare(x, projection.packed, choices) for projection in projections] if particular else [x]
    operands = tuple(Operand(rows) if tile.slots == 1 else Operand(*to_halves(rows)) for rows in inputs)
    # A busy expert's programs loop, since the host does not know which experts are busy.
    slot_tiles = triton.cdiv(min(slots, 2 * slots // experts + 1) if grouped else slots, tile.slots)
    grid = sum(triton.cdiv(rows, tile.rows) for rows in heights), slot_tiles, experts if grouped else 1
    _products[grid](
        tuple(projections), outs, operands if particular else operands * len(projections), slots,
        None if grouped else choices, members, counts, activation, slots // len(inputs[0]),
        tile.slots, tile.rows, tile.units, num_warps=tile.warps, num_stages=tile.stages, maxnreg=tile.registers,
    )  # fmt: skip
    return outs
