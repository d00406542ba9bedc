"""Stored weights, rearranged on the device for the kernels. One layout serves every format.

A row is cut into *units* of 32 columns, and one thread decodes a whole unit. Rows are interleaved in *panels* of 32,
so that neighbouring threads read neighbouring words. Experts are stacked, each padded to whole panels.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton.language as tl

from skerry.formats import BlockFormat, Field, FloatFormat, Format, row_bytes
from skerry.weights import Weight

UNIT = 32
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


class Packed(NamedTuple):
    layout: tl.constexpr  # of a Layout
    codes: torch.Tensor  # int32 [panels, units, words, PANEL]
    halves: torch.Tensor | None = None  # float16 [panels, blocks, d and perhaps dmin, PANEL]
    scales: torch.Tensor | None = None  # int8 or int16 [panels, units, 1, PANEL]: each sub-block's scale, then minimum


def layout_of(format: Format, rows: int, columns: int) -> Layout:
    shape = rows, columns, -(-rows // PANEL) * PANEL, -(-columns // UNIT)
    if isinstance(format, FloatFormat):
        return Layout(*shape, words=8 * format.block_bytes, float_type=format.dtype)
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
    )


def pack(weight: Weight, device: torch.device) -> Packed:
    format = weight.format
    *experts, rows, columns = weight.shape
    layout = layout_of(format, rows, columns)
    shape = math.prod(experts), layout.padded_rows, row_bytes(format, layout.units * UNIT)
    stored = torch.zeros(shape, dtype=torch.uint8, device=device)  # zero bytes are zero weights in every format
    for padded, matrix in zip(stored, weight.matrices(), strict=True):
        padded[:rows, : matrix.shape[1]] = torch.tensor(matrix, device=device)

    panels = stored.view(-1, PANEL, shape[-1])
    stride = max(1, _WEIGHTS_AT_ONCE // (PANEL * columns))
    arrays: list[torch.Tensor] = []
    for first in range(0, len(panels), stride):
        some = panels[first : first + stride]
        pieces = [some.view(torch.int32)] if isinstance(format, FloatFormat) else _split_blocks(format, some)
        pieces = [piece.view(len(some), PANEL, -1).transpose(1, 2) for piece in pieces]
        arrays = arrays or [piece.new_empty(len(panels), *piece.shape[1:]) for piece in pieces]
        for array, piece in zip(arrays, pieces, strict=True):
            array[first : first + stride] = piece
    return Packed(tl.constexpr(layout), *arrays)


def _split_blocks(format: BlockFormat, stored: torch.Tensor) -> list[torch.Tensor]:
    """The arrays of `Packed`, still row by row."""
    blocks = stored.view(-1, format.block_bytes)

    # Four neighbouring codes take the same bits of a word's four bytes, so one shift and mask frees them all.
    quads = _elements(format.codes, blocks).view(-1, UNIT // 4, 4)
    words = []
    for plane in format.codes.planes:
        bits = (quads & (1 << plane.width) - 1).view(len(quads), plane.width, -1, 4)
        words.append(_side_by_side(bits.unbind(2), plane.width))
        quads = quads >> plane.width
    offsets = [offset for offset in (format.d_offset, format.dmin_offset) if offset is not None]
    halves = torch.cat([blocks[:, offset : offset + 2] for offset in offsets], 1)
    arrays = [torch.cat(words, 1).view(torch.int32), halves.view(torch.float16)]

    if format.scales:
        scales, width = _elements(format.scales, blocks).short(), format.scales.bits
        if format.mins:
            scales |= _elements(format.mins, blocks).short() << width
            width += format.mins.bits
        sub_blocks = scales.view(len(quads), -1).unbind(1)
        arrays.append(_side_by_side(sub_blocks, width).to(torch.int8 if len(sub_blocks) * width <= 8 else torch.int16))
    return arrays


def _elements(field: Field, blocks: torch.Tensor) -> torch.Tensor:
    """uint8 [blocks, field.count]"""
    elements = blocks.new_zeros(len(blocks), field.count)
    below = 0
    for plane in field.planes:
        positions = torch.tensor(plane.positions, device=blocks.device)
        elements |= (blocks[:, positions // 8] >> (positions % 8).byte() & (1 << plane.width) - 1) << below
        below += plane.width
    return elements ^ field.stored_flip


def _side_by_side(fields: tuple[torch.Tensor, ...], width: int) -> torch.Tensor:
    return sum((field << index * width for index, field in enumerate(fields[1:], 1)), fields[0])
