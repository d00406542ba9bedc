"""Stored rows of any integer format as one form that gradients can move, and back."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from skerry.formats import (
    BlockFormat,
    Field,
    FloatFormat,
    Format,
    GridFormat,
    GroupedFormat,
    dequantize,
    grouped_rows,
    pack,
    unpack,
)
from skerry.formats.codec import read_field, write_field
from skerry.formats.ggml import F16
from skerry.layouts.modules import packed
from skerry.weights import Weight

Tunable = BlockFormat | GridFormat | GroupedFormat


@dataclass(frozen=True)
class Form:
    """weight = d * scales * (level - zero) + dmin * mins, where a level is a code or its entry in `codebook`.

    Tensors are floats that broadcast to [rows, blocks, sub-blocks, columns of a sub-block].
    """

    codes: Tensor
    highest_code: int | None  # None where the codes are levels that cannot be stepped through
    d: Tensor
    precision: FloatFormat  # of `d` and `dmin`
    zero: Tensor
    scales: Tensor
    dmin: Tensor | None = None
    mins: Tensor | None = None
    codebook: Tensor | None = None  # ascending


def tunable_format(weight: Weight) -> Tunable | None:
    """The format of all of the weight's rows, if they have one that can be tuned."""
    format, *others = {_without_inputs(part.format) for part in weight.parts}
    if others or isinstance(format, FloatFormat) or weight.stays_in_file:
        return None
    if isinstance(format, BlockFormat) and format.d_is_exponent:
        return None
    return None if isinstance(format, GroupedFormat) and format.column_groups else format


def _without_inputs(format: Format) -> Format:
    return replace(format, input_rounding=None) if isinstance(format, GroupedFormat) else format


def read_form(format: Tunable, stored: np.ndarray, device: torch.device) -> Form:
    """`stored` is uint8 [rows, row bytes]."""

    def spread(values: np.ndarray, width: int = 1) -> Tensor:
        shape = (len(stored), len(values) // len(stored), -1, width)
        return torch.tensor(values, device=device).float().reshape(shape)

    def constant(value: float) -> Tensor:
        return torch.full((1, 1, 1, 1), float(value), device=device).expand(len(stored), 1, 1, 1)

    if isinstance(format, BlockFormat):
        blocks = unpack(format, stored)
        return Form(
            codes=spread(blocks.codes, format.sub_block),
            highest_code=len(format.levels) - 1,
            d=spread(blocks.d),
            precision=F16,
            zero=constant(format.codes.zero),
            scales=spread(blocks.scales) - format.scales.zero
            if format.scales and blocks.scales is not None
            else constant(1),
            dmin=None if blocks.dmin is None else spread(blocks.dmin),
            mins=format.min_sign * (constant(1) if blocks.mins is None else spread(blocks.mins)),
            codebook=torch.tensor(format.codebook, device=device).float() if format.codebook else None,
        )
    if isinstance(format, GridFormat):
        each = stored.reshape(-1, format.block_bytes)
        d = read_field(np, format.d, each).astype(np.uint16).view(np.float16)
        levels = dequantize(format, _with_field(each, format.d, np.ones_like(d).view(np.uint16)))
        return Form(spread(levels, format.block), None, spread(d), F16, constant(0), constant(1))
    scales = dequantize(format.scale, np.ascontiguousarray(stored[:, format.scales_offset : format.zeros_offset]))
    levels = dequantize(format, _with_scales(format, stored, torch.ones(scales.shape)))
    levels = np.pad(levels, ((0, 0), (0, -format.columns % format.group))).reshape(-1, format.group)
    if format.element == "e4m3":
        zero, highest = constant(0), None
    else:
        zeros = stored[:, format.zeros_offset :].reshape(-1, 1)
        zero, highest = spread(zeros) if format.zero_points else constant(1 << format.bits - 1), (1 << format.bits) - 1
    return Form(
        spread(levels, format.group) + zero, highest, spread(scales.reshape(-1, 1)), format.scale, zero, constant(1)
    )


def written_form(format: Tunable, stored: np.ndarray, form: Form) -> np.ndarray:
    """A copy of the rows that `form` was read from, with its codes, `d` and `dmin`. They must be rounded."""

    def halves(values: Tensor) -> np.ndarray:
        return values.half().reshape(-1, 1).numpy(force=True)

    if isinstance(format, GridFormat):
        each = stored.reshape(-1, format.block_bytes)
        return _with_field(each, format.d, halves(form.d).view(np.uint16)).reshape(stored.shape)
    if isinstance(format, GroupedFormat) and format.element == "e4m3":
        return _with_scales(format, stored, form.d)
    codes = form.codes.to(torch.uint8).numpy(force=True)
    if isinstance(format, BlockFormat):
        dmin = None if form.dmin is None else halves(form.dmin)
        blocks = replace(unpack(format, stored), codes=codes.reshape(-1, format.block), d=halves(form.d), dmin=dmin)
        return pack(format, blocks).reshape(stored.shape)
    stream = packed(codes.reshape(len(stored), -1)[:, : format.columns], format.bits)
    zeros = stored[:, format.zeros_offset :] if format.zero_points else None
    return grouped_rows(format, stream, _scale_bytes(format, form.d), zeros)


def _scale_bytes(format: GroupedFormat, scales: Tensor) -> np.ndarray:
    kept = scales.flatten(1).to(getattr(torch, format.scale.dtype)).contiguous()
    return kept.view(torch.uint8).numpy(force=True).view(f"u{format.scale.block_bytes}")


def _with_scales(format: GroupedFormat, stored: np.ndarray, scales: Tensor) -> np.ndarray:
    changed = np.array(stored)
    changed[:, format.scales_offset : format.zeros_offset] = _scale_bytes(format, scales).view(np.uint8)
    return changed


def _with_field(blocks: np.ndarray, field: Field, elements: np.ndarray) -> np.ndarray:
    difference = np.zeros_like(blocks)
    write_field(field, read_field(np, field, blocks) ^ elements, difference)
    changed: np.ndarray = blocks ^ difference
    return changed
