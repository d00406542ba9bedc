"""Stored bytes to and from the canonical form. This is the reference; kernels have their own fast route.

Decoding uses only what NumPy and torch have in common, so the torch backend runs the same code on its device.
"""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from skerry.formats.description import BlockFormat, Field, FloatFormat, Format


@dataclass(frozen=True)
class Blocks:
    """Blocks in the canonical form, one on each row of every array. Fields hold their unsigned elements."""

    codes: np.ndarray  # uint8 [blocks, block]
    d: np.ndarray  # float16 [blocks, 1]
    dmin: np.ndarray | None = None  # float16 [blocks, 1]
    scales: np.ndarray | None = None  # uint8 [blocks, sub-blocks]
    mins: np.ndarray | None = None  # uint8 [blocks, sub-blocks]


def _read_field(arrays: ModuleType, field: Field, stored: Any) -> Any:
    elements = arrays.zeros((len(stored), field.count), dtype=arrays.uint8, device=stored.device)
    below = 0
    for plane in field.planes:
        byte, shift = np.divmod(plane.positions, 8)
        shifted = stored[:, byte] >> arrays.asarray(shift.astype(np.uint8), device=stored.device)
        elements |= (shifted & (1 << plane.width) - 1) << below
        below += plane.width
    return elements ^ field.stored_flip


def _write_field(field: Field, elements: np.ndarray, stored: np.ndarray) -> None:
    rest = elements ^ np.uint8(field.stored_flip)
    for plane in field.planes:
        byte, shift = np.divmod(plane.positions, 8)
        for at in set(shift.tolist()):  # elements with the same shift never share a byte
            stored[:, byte[shift == at]] |= (rest[:, shift == at] & (1 << plane.width) - 1) << at
        rest = rest >> plane.width


def unpack(format: BlockFormat, data: np.ndarray, arrays: ModuleType = np) -> Blocks:
    stored = data.reshape(-1, format.block_bytes)

    def half(offset: int) -> np.ndarray:
        halves: np.ndarray = stored[:, offset : offset + 2].flatten().view(arrays.float16)
        return halves[:, None]

    return Blocks(
        codes=_read_field(arrays, format.codes, stored),
        d=half(format.d_offset),
        dmin=None if format.dmin_offset is None else half(format.dmin_offset),
        scales=_read_field(arrays, format.scales, stored) if format.scales else None,
        mins=_read_field(arrays, format.mins, stored) if format.mins else None,
    )


def pack(format: BlockFormat, blocks: Blocks) -> np.ndarray:
    """The stored form, as uint8 [blocks, block bytes]."""
    stored = np.zeros((len(blocks.codes), format.block_bytes), np.uint8)
    for field, elements in ((format.codes, blocks.codes), (format.scales, blocks.scales), (format.mins, blocks.mins)):
        if field and elements is not None:
            _write_field(field, elements, stored)
    for offset, halves in ((format.d_offset, blocks.d), (format.dmin_offset, blocks.dmin)):
        if offset is not None and halves is not None:
            stored[:, offset : offset + 2] = halves.view(np.uint8)
    return stored


def dequantize(format: Format, data: np.ndarray) -> np.ndarray:
    """uint8 [..., row bytes] to float32 [..., columns]."""
    values: np.ndarray = dequantize_with(np, format, data)
    return values


def dequantize_with(arrays: ModuleType, format: Format, data: Any) -> Any:
    """`dequantize` for an array of the library `arrays`, which is NumPy or torch."""

    def floats(values: Any) -> Any:
        return arrays.asarray(values, dtype=arrays.float32, device=data.device, copy=True)

    if isinstance(format, FloatFormat):
        if format.dtype == "bfloat16":  # the top half of a float32; ml_dtypes would add 0.4 s to every launch
            return (arrays.asarray(data.view(arrays.int16), dtype=arrays.int32, device=data.device) << 16).view(
                arrays.float32
            )
        return floats(data.view(getattr(arrays, format.dtype)))
    blocks = unpack(format, data, arrays)
    step = floats(blocks.d)
    if format.scales:
        step = step * (floats(blocks.scales) - format.scales.zero)
    if format.codebook:
        levels = floats(format.codebook)[arrays.asarray(blocks.codes, dtype=arrays.int32, device=data.device)]
    else:
        levels = floats(blocks.codes) - format.codes.zero
    values = levels.reshape(len(step), -1, format.sub_block) * step[..., None]
    if blocks.dmin is not None:
        low = format.min_sign * floats(blocks.dmin)
        values += (low if blocks.mins is None else low * blocks.mins)[..., None]
    return values.reshape(*data.shape[:-1], -1)
