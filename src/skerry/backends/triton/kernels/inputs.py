"""What a matrix asks of its input: its own order of the columns, or rounding to int8."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl

from skerry.backends.triton.kernels.rows import block_and_warps
from skerry.backends.triton.packing import Packed

_NO_FRACTION = tl.constexpr(1.5 * 2**23)  # a float32 of this size has none
_TINY = tl.constexpr(2.0**-126)


@triton.jit
def nearest(x):
    """Ties go to the even integer."""
    return tl.clamp(x, -1e6, 1e6) + _NO_FRACTION - _NO_FRACTION


@triton.jit
def _prepare(packed, x, choices, out, SLOTS_PER_TOKEN: tl.constexpr, BLOCK: tl.constexpr):
    L: tl.constexpr = packed.layout.value
    slot, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    expert, inside = 0 if choices is None else tl.load(choices + slot), column < L.columns
    source = column if packed.order is None else tl.load(packed.order + expert * L.columns + column, inside, 0)
    row = tl.load(x + slot // SLOTS_PER_TOKEN * L.columns + source, inside, 0.0)
    if L.rounding != "":
        if L.rounding == "static":
            scale, zero = tl.load(packed.ranges + 2 * expert), tl.load(packed.ranges + 2 * expert + 1)
        elif L.rounding == "symmetric":
            scale, zero = tl.maximum(tl.div_rn(tl.max(tl.abs(row)), 127.5), _TINY), 0.0
        else:
            low = tl.minimum(tl.min(row), 0.0)
            scale = tl.maximum(tl.div_rn(tl.maximum(tl.max(row), 0.0) - low, 255.0), _TINY)
            zero = nearest(-128 - tl.div_rn(low, scale))
        row = (tl.clamp(nearest(tl.div_rn(row, scale) + zero), -128.0, 127.0) - zero) * scale
    tl.store(out + slot * L.columns + column, row, inside)


def is_particular(packed: Packed) -> bool:
    return packed.order is not None or bool(packed.layout.value.rounding)


def prepare(x: torch.Tensor, packed: Packed, choices: torch.Tensor | None) -> torch.Tensor:
    """A row for each slot, since each expert has an order and a scale of its own."""
    out = x.new_empty(len(x) if choices is None else choices.numel(), x.shape[1])
    block, warps = block_and_warps(x.shape[1])
    _prepare[(len(out),)](packed, x, choices, out, len(out) // len(x), block, num_warps=warps)
    return out
