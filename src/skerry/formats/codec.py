"""Stored bytes to and from the canonical form, in NumPy. This is the reference; kernels have their own fast route."""

from dataclasses import dataclass

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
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


def _read_field(field: Field, stored: np.ndarray) -> np.ndarray:
    elements = np.zeros((len(stored), field.count), np.uint8)
    below = 0
    for plane in field.planes:
        byte, shift = np.divmod(plane.positions, 8)
        elements |= (stored[:, byte] >> shift.astype(np.uint8) & (1 << plane.width) - 1) << below
        below += plane.width
    return elements ^ np.uint8(field.stored_flip)


def _write_field(field: Field, elements: np.ndarray, stored: np.ndarray) -> None:
    rest = elements ^ np.uint8(field.stored_flip)
    for plane in field.planes:
        byte, shift = np.divmod(plane.positions, 8)
        for at in set(shift.tolist()):  # elements with the same shift never share a byte
            stored[:, byte[shift == at]] |= (rest[:, shift == at] & (1 << plane.width) - 1) << at
        rest = rest >> plane.width


def unpack(format: BlockFormat, data: np.ndarray) -> Blocks:
    stored = data.reshape(-1, format.block_bytes)

    def half(offset: int) -> np.ndarray:
        return stored[:, offset : offset + 2].copy().view(np.float16)

    return Blocks(
        codes=_read_field(format.codes, stored),
        d=half(format.d_offset),
        dmin=None if format.dmin_offset is None else half(format.dmin_offset),
        scales=_read_field(format.scales, stored) if format.scales else None,
        mins=_read_field(format.mins, stored) if format.mins else None,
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
    if isinstance(format, FloatFormat):
        return data.view(format.dtype).astype(np.float32)
    blocks = unpack(format, data)
    step = blocks.d.astype(np.float32)
    if format.scales and blocks.scales is not None:
        step = step * (blocks.scales.astype(np.float32) - format.scales.zero)
    levels = np.array(format.levels, np.float32)[blocks.codes]
    values: np.ndarray = levels.reshape(len(step), -1, format.sub_block) * step[..., None]
    if blocks.dmin is not None:
        low = format.min_sign * blocks.dmin.astype(np.float32)
        values += (low if blocks.mins is None else low * blocks.mins)[..., None]
    return values.reshape(*data.shape[:-1], -1)
