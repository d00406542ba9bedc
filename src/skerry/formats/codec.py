"""Stored bytes to and from the canonical form. This is the reference; kernels have their own fast route.

Decoding uses only what NumPy and torch have in common, so the torch backend runs the same code on its device.
"""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from skerry.formats.description import BlockFormat, Field, FloatFormat, Format, GridFormat, GroupedFormat
from skerry.formats.grids import grid_codes


@dataclass(frozen=True)
class Blocks:
    """Blocks in the canonical form, one on each row of every array. Fields hold their unsigned elements."""

    codes: np.ndarray  # uint8 [blocks, block]
    d: np.ndarray  # float16 [blocks, 1], or uint8 if it is an exponent
    dmin: np.ndarray | None = None  # float16 [blocks, 1]
    scales: np.ndarray | None = None  # uint8 [blocks, sub-blocks]
    mins: np.ndarray | None = None  # uint8 [blocks, sub-blocks]


def read_field(arrays: ModuleType, field: Field, stored: Any) -> Any:
    dtype = arrays.uint8 if field.bits <= 8 else arrays.int32
    elements = arrays.zeros((len(stored), field.count), dtype=dtype, device=stored.device)
    below = 0
    for plane in field.planes:
        byte, shift = np.divmod(plane.positions, 8)
        shifted = stored[:, byte] >> arrays.asarray(shift.astype(np.uint8), device=stored.device)
        elements |= arrays.asarray(shifted & (1 << plane.width) - 1, dtype=dtype, device=stored.device) << below
        below += plane.width
    return elements ^ field.stored_flip


def write_field(field: Field, elements: np.ndarray, stored: np.ndarray) -> None:
    rest = elements ^ np.uint8(field.stored_flip)
    for plane in field.planes:
        byte, shift = np.divmod(plane.positions, 8)
        for at in set(shift.tolist()):  # elements with the same shift never share a byte
            stored[:, byte[shift == at]] |= (rest[:, shift == at] & (1 << plane.width) - 1).astype(np.uint8) << at
        rest = rest >> plane.width


def unpack(format: BlockFormat, data: np.ndarray, arrays: ModuleType = np) -> Blocks:
    stored = data.reshape(-1, format.block_bytes)

    def half(offset: int) -> np.ndarray:
        halves: np.ndarray = stored[:, offset : offset + 2].flatten().view(arrays.float16)
        return halves[:, None]

    return Blocks(
        codes=read_field(arrays, format.codes, stored),
        d=stored[:, format.d_offset, None] if format.d_is_exponent else half(format.d_offset),
        dmin=None if format.dmin_offset is None else half(format.dmin_offset),
        scales=read_field(arrays, format.scales, stored) if format.scales else None,
        mins=read_field(arrays, format.mins, stored) if format.mins else None,
    )


def pack(format: BlockFormat, blocks: Blocks) -> np.ndarray:
    """The stored form, as uint8 [blocks, block bytes]."""
    stored = np.zeros((len(blocks.codes), format.block_bytes), np.uint8)
    for field, elements in ((format.codes, blocks.codes), (format.scales, blocks.scales), (format.mins, blocks.mins)):
        if field and elements is not None:
            write_field(field, elements, stored)
    for offset, halves in ((format.d_offset, blocks.d), (format.dmin_offset, blocks.dmin)):
        if offset is not None and halves is not None:
            stored[:, offset : offset + halves.itemsize] = halves.view(np.uint8)
    return stored


def grouped_rows(
    format: GroupedFormat, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None = None
) -> np.ndarray:
    """Stored rows, as uint8 [rows, row bytes]. Any argument may be a transposed view.

    `codes` is [rows, any], of any type whose bytes are each row's stream of bits. `scales` holds the bits of
    `format.scale` in any type of that size, and `zeros` holds numbers. Both broadcast to [rows, groups].
    """
    stored = np.zeros((len(codes), format.block_bytes), np.uint8)
    stream = np.ascontiguousarray(codes).view(np.uint8)
    stored[:, : stream.shape[1]] = stream
    stored[:, format.scales_offset : format.zeros_offset].view(scales.dtype)[:] = scales
    if zeros is not None:
        stored[:, format.zeros_offset :] = zeros
    return stored


def dequantize(format: Format, data: np.ndarray) -> np.ndarray:
    """uint8 [..., row bytes] to float32 [..., columns]."""
    values: np.ndarray = dequantize_with(np, format, data)
    return values


def dequantize_with(arrays: ModuleType, format: Format, data: Any) -> Any:
    """`dequantize` for an array of the library `arrays`, which is NumPy or torch."""
    if isinstance(format, FloatFormat):
        return _widened(arrays, format, data)
    decoder = _Decoder(arrays, data.reshape(-1, format.block_bytes))
    if isinstance(format, BlockFormat):
        values = decoder.blocks(format)
    else:
        values = decoder.grid(format) if isinstance(format, GridFormat) else decoder.grouped(format)
    return values.reshape(*data.shape[:-1], -1)


def _widened(arrays: ModuleType, format: FloatFormat, data: Any) -> Any:
    if format.dtype == "bfloat16":  # the top half of a float32; ml_dtypes would add 0.4 s to every launch
        halves = arrays.asarray(data.view(arrays.int16), dtype=arrays.int32, device=data.device)
        return (halves << 16).view(arrays.float32)
    stored = data.view(getattr(arrays, format.dtype))
    return arrays.asarray(stored, dtype=arrays.float32, device=data.device, copy=True)


def _e4m3_values() -> np.ndarray:
    exponent, fraction = np.divmod(np.arange(128), 8)
    magnitudes = np.ldexp(fraction + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    magnitudes[-1] = np.nan
    return np.concatenate([magnitudes, -magnitudes])


class _Decoder:
    """Turns uint8 [blocks, block bytes] into float32 with a block on each row."""

    def __init__(self, arrays: ModuleType, stored: Any) -> None:
        self._arrays, self._stored = arrays, stored

    def _as(self, dtype: str, values: Any) -> Any:
        return self._arrays.asarray(values, dtype=getattr(self._arrays, dtype), device=self._stored.device)

    def _floats(self, values: Any) -> Any:
        return self._as("float32", values)

    def _look_up(self, table: Any, indices: Any) -> Any:
        return self._floats(table)[self._as("int32", indices)]

    def _read(self, field: Field) -> Any:
        return read_field(self._arrays, field, self._stored)

    def blocks(self, format: BlockFormat) -> Any:
        blocks, floats = unpack(format, self._stored, self._arrays), self._floats
        step = self._look_up(2.0 ** np.arange(-128, 128), blocks.d) if format.d_is_exponent else floats(blocks.d)
        if format.scales:
            step = step * (floats(blocks.scales) - format.scales.zero)
        if format.codebook:
            levels = self._look_up(format.codebook, blocks.codes)
        else:
            levels = floats(blocks.codes) - format.codes.zero
        values = levels.reshape(len(step), -1, format.sub_block) * step[..., None]
        if blocks.dmin is not None:
            low = format.min_sign * floats(blocks.dmin)
            values += (low if blocks.mins is None else low * blocks.mins)[..., None]
        return values

    def grid(self, format: GridFormat) -> Any:
        count, signs = len(self._stored), self._read(format.signs)
        if format.omits_signs:
            signs = signs.reshape(count, -1, 7)
            signs = self._arrays.concatenate([signs, self._as("uint8", signs.sum(-1)[..., None] & 1)], -1)
        signs = signs.reshape(count, -1, 1)
        codes = self._as("uint8", grid_codes(format.name))[self._as("int32", self._read(format.indices))]
        places = codes.reshape(count, signs.shape[1], -1) + signs * len(format.levels[0])
        levels = self._look_up(format.levels[0] + format.levels[1], places)
        d = self._floats(self._as("int16", self._read(format.d)).view(self._arrays.float16))
        step = d * format.unit * (2 * self._floats(self._read(format.scales)) + 1)
        return levels.reshape(count, -1, format.sub_block) * step[..., None]

    def grouped(self, format: GroupedFormat) -> Any:
        stored, columns = self._stored, np.arange(format.columns)
        groups = self._as(
            "int64", np.array(format.column_groups()) if format.column_groups else columns // format.group
        )
        scale_bytes = stored[:, np.arange(format.scales_offset, format.zeros_offset)].flatten()
        scales = dequantize_with(self._arrays, format.scale, scale_bytes).reshape(len(stored), -1)[:, groups]
        if format.element == "e4m3":
            return self._look_up(_e4m3_values(), stored[:, : format.columns]) * scales
        byte, shift = np.divmod(columns * format.bits, 8)
        window = stored[:, byte]
        if 8 % format.bits:  # codes straddle bytes
            window = self._as("int32", window) | self._as("int32", stored[:, byte + 1]) << 8
        codes = self._floats(window >> self._as("uint8", shift) & (1 << format.bits) - 1)
        zeros = stored[:, format.zeros_offset :][:, groups] if format.zero_points else 1 << format.bits - 1
        return (codes - zeros) * scales
