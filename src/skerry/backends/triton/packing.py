"""Stored weights, rearranged on the device for the kernels. One layout serves every format.

A row is cut into *units* of 32 columns, and one thread decodes a whole unit. Rows are interleaved in *panels* of 32,
so that neighbouring threads read neighbouring words. Experts are stacked, each padded to whole panels.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch.nn.functional import pad

from skerry.backends.triton.coverage import UNIT, covered
from skerry.formats import BlockFormat, FloatFormat, Format, GroupedFormat, row_bytes
from skerry.formats.codec import read_field
from skerry.weights import Weight, row_count

PANEL = 32
_WEIGHTS_AT_ONCE = 1 << 25  # bounds the memory that repacking borrows


@dataclass(frozen=True)
class Layout:
    """What a kernel is specialised on: a matrix's shape, and its format's description without the bit positions."""

    rows: int
    columns: int
    padded_rows: int
    units: int  # in a row
    words: int  # in a unit, which is also the bits of one code
    float_type: str = ""  # empty for integer formats, which the other fields describe
    planes: tuple[int, ...] = ()  # their widths
    zero: int = 0
    codebook: tuple[int, ...] = ()  # each level plus `zero`, which makes it an unsigned byte
    block_units: int = 1
    sub_blocks: int = 1  # in a unit
    scale_bits: int = 0
    scale_zero: int = 0
    min_bits: int = 0
    min_sign: int = 0  # 0 without dmin
    d_type: str = "float16"  # or "exponent"
    zero_points: bool = False  # whether each block has a `zero` of its own
    e4m3: bool = False  # whether the codes are 8-bit floats
    rounding: str = ""  # of the input to int8: "static", "symmetric" or "asymmetric"


class Packed(NamedTuple):
    layout: tl.constexpr  # of a Layout
    codes: torch.Tensor  # int32 [panels, units, words, PANEL]
    halves: torch.Tensor | None = None  # d_type [panels, blocks, d and perhaps dmin, PANEL]
    scales: torch.Tensor | None = None  # int8 or int16 [panels, units, 1, PANEL]: each sub-block's scale, then minimum
    zeros: torch.Tensor | None = None  # uint8 [panels, blocks, 1, PANEL]
    order: torch.Tensor | None = None  # int32 [experts, columns]: the true columns, where they are sorted by group
    ranges: torch.Tensor | None = None  # float32 [experts, 2]: the input's static scale and zero


def can_pack(weight: Weight) -> bool:
    """Experts may differ only in what is data to a kernel."""
    formats = {part.format for part in weight.parts}
    return all(map(covered, formats)) and len({layout_of(format, *weight.shape[-2:]) for format in formats}) == 1


def layout_of(format: Format, rows: int, columns: int) -> Layout:
    shape = rows, columns, -(-rows // PANEL) * PANEL, -(-columns // UNIT)
    if isinstance(format, FloatFormat):
        return Layout(*shape, words=8 * format.block_bytes, float_type=format.dtype)
    if isinstance(format, GroupedFormat):
        rounding = format.input_rounding
        dynamic = "" if rounding is None else "symmetric" if rounding.symmetric else "asymmetric"
        return Layout(
            *shape,
            words=format.bits,
            planes=(2, 1) if format.bits == 3 else (format.bits,),
            zero=1 << format.bits - 1,
            block_units=-(-min(format.group, columns) // UNIT),
            d_type=format.scale.dtype,
            zero_points=format.zero_points,
            e4m3=format.element == "e4m3",
            rounding="static" if rounding and rounding.static else dynamic,
        )
    assert isinstance(format, BlockFormat), "grids are not covered, and go through torch"
    zero = -min(format.levels)
    return Layout(
        *shape,
        words=format.codes.bits,
        planes=tuple(plane.width for plane in format.codes.planes),
        zero=zero,
        codebook=tuple(level + zero for level in format.codebook or ()),
        block_units=format.block // UNIT,
        sub_blocks=UNIT // format.sub_block,
        scale_bits=format.scales.bits if format.scales else 0,
        scale_zero=format.scales.zero if format.scales else 0,
        min_bits=format.mins.bits if format.mins else 0,
        min_sign=0 if format.dmin_offset is None else format.min_sign,
        d_type="exponent" if format.d_is_exponent else "float16",
    )


def pack(weight: Weight, device: torch.device) -> Packed:
    format = weight.format
    *experts, rows, columns = weight.shape
    layout = layout_of(format, rows, columns)
    width = format.block_bytes if isinstance(format, GroupedFormat) else row_bytes(format, layout.units * UNIT)
    # Zero bytes are zero weights in every format.
    stored = torch.zeros(math.prod(experts), layout.padded_rows, width, dtype=torch.uint8, device=device)
    matrices = (part.rows(at, at + rows) for part in weight.parts for at in range(0, row_count(part), rows))
    for padded, matrix in zip(stored, matrices, strict=True):
        padded[:rows, : matrix.shape[1]] = torch.tensor(matrix, device=device)
    arrays = _input_arrays(weight, device) if isinstance(format, GroupedFormat) else {}

    panels = stored.view(-1, PANEL, width)
    stride = max(1, _WEIGHTS_AT_ONCE // (PANEL * columns))
    for first in range(0, len(panels), stride):
        some = panels[first : first + stride]
        if isinstance(format, GroupedFormat):
            owners = torch.arange(first, first + len(some), device=device) // (layout.padded_rows // PANEL)
            pieces = _split_groups(format, layout, some, arrays["order"][owners] if "order" in arrays else None)
        elif isinstance(format, BlockFormat):
            pieces = _split_blocks(format, layout, some)
        else:
            pieces = {"codes": some.view(torch.int32)}
        for name, piece in pieces.items():
            interleaved = piece.reshape(len(some), PANEL, -1).transpose(1, 2)
            if name not in arrays:
                arrays[name] = piece.new_empty(len(panels), *interleaved.shape[1:])
            arrays[name][first : first + stride] = interleaved
    return Packed(tl.constexpr(layout), **arrays)


def _input_arrays(weight: Weight, device: torch.device) -> dict[str, torch.Tensor]:
    formats = [part.format for part in weight.parts if isinstance(part.format, GroupedFormat)]
    arrays: dict[str, np.ndarray] = {}
    if any(format.column_groups for format in formats):
        groups = [format.column_groups() if format.column_groups else np.zeros(format.columns) for format in formats]
        arrays["order"] = np.argsort(groups, kind="stable").astype(np.int32)
    roundings = [format.input_rounding for format in formats if format.input_rounding]
    if ranges := [rounding.static() for rounding in roundings if rounding.static]:
        arrays["ranges"] = np.array(ranges, np.float32)
    sharing = math.prod(weight.shape[:-2]) // len(formats)
    return {name: torch.tensor(array.repeat(sharing, 0), device=device) for name, array in arrays.items()}


def _words(codes: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Four neighbouring codes take the same bits of a word's four bytes, so one shift and mask frees them all."""
    quads, words = codes.reshape(-1, UNIT // 4, 4), []
    for width in layout.planes:
        bits = (quads & (1 << width) - 1).view(len(quads), width, -1, 4)
        words.append(_side_by_side(bits.unbind(2), width))
        quads = quads >> width
    return torch.cat(words, 1).view(torch.int32)


def _split_groups(
    format: GroupedFormat, layout: Layout, stored: torch.Tensor, order: torch.Tensor | None
) -> dict[str, torch.Tensor]:
    """The arrays of `Packed`, still row by row. `order` has a row for each panel."""
    columns = torch.arange(format.columns, device=stored.device).expand(len(stored), -1) if order is None else order
    bit = format.bits * pad(columns.long(), (0, -format.columns % UNIT))[:, None]
    byte, shift = (bit // 8).expand(-1, PANEL, -1), (bit % 8).byte()
    codes = stored.gather(2, byte) >> shift
    if 8 % format.bits:  # codes straddle bytes
        codes |= stored[..., 1:].gather(2, byte) << 7 - shift << 1
    scales = stored[..., format.scales_offset : format.zeros_offset].contiguous()
    arrays = {"codes": _words(codes, layout), "halves": scales.view(getattr(torch, layout.d_type))}
    return arrays | {"zeros": stored[..., format.zeros_offset :]} if format.zero_points else arrays


def _split_blocks(format: BlockFormat, layout: Layout, stored: torch.Tensor) -> dict[str, torch.Tensor]:
    """The arrays of `Packed`, still row by row."""
    blocks = stored.view(-1, format.block_bytes)
    arrays = {"codes": _words(read_field(torch, format.codes, blocks), layout), "halves": blocks[:, format.d_offset]}
    if not format.d_is_exponent:
        offsets = [offset for offset in (format.d_offset, format.dmin_offset) if offset is not None]
        arrays["halves"] = torch.cat([blocks[:, offset : offset + 2] for offset in offsets], 1).view(torch.float16)
    if format.scales:
        scales, width = read_field(torch, format.scales, blocks).short(), format.scales.bits
        if format.mins:
            scales |= read_field(torch, format.mins, blocks).short() << width
            width += format.mins.bits
        sub_blocks = scales.view(-1, layout.sub_blocks).unbind(1)
        dtype = torch.int8 if len(sub_blocks) * width <= 8 else torch.int16
        arrays["scales"] = _side_by_side(sub_blocks, width).to(dtype)
    return arrays


def _side_by_side(fields: tuple[torch.Tensor, ...], width: int) -> torch.Tensor:
    return sum((field << index * width for index, field in enumerate(fields[1:], 1)), fields[0])
