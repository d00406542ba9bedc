"""Random stored weights in any format."""

from dataclasses import replace

import gguf
import numpy as np

from skerry.formats import FloatFormat, GridFormat, GroupedFormat, grouped_rows


def random_stored(format, rows, columns, rng):
    """uint8 [rows, row bytes] in which every code, scale and minimum occurs, and every float is finite."""
    if isinstance(format, FloatFormat):
        return gguf.quantize(
            rng.standard_normal((rows, columns), np.float32), gguf.GGMLQuantizationType[format.name]
        ).view(np.uint8)
    if isinstance(format, GroupedFormat):
        return random_grouped(format, rows, rng)[0]
    stored = rng.integers(0, 256, (rows * columns // format.block, format.block_bytes), np.uint8)
    if isinstance(format, GridFormat):
        byte, shift = divmod(format.d.planes[-1].positions[0] + format.d.planes[-1].width - 2, 8)
        stored[:, byte] &= 0xFF ^ 1 << shift  # the top bit of d's exponent
        return stored.reshape(rows, -1)
    if format.d_is_exponent:
        stored[:, format.d_offset] = rng.integers(116, 124, len(stored))
        return stored.reshape(rows, -1)
    for offset in {format.d_offset, format.dmin_offset} - {None}:
        stored[:, offset : offset + 2] = rng.normal(0, 0.01, (len(stored), 1)).astype(np.float16).view(np.uint8)
    return stored.reshape(rows, -1)


def random_grouped(format, rows, rng):
    """Stored rows, and the weights that they stand for, worked out without the codec."""
    codes = rng.integers(0, 1 << format.bits, (rows, format.columns), np.uint8)
    kind = gguf.GGMLQuantizationType[format.scale.name]
    scales = gguf.quantize(rng.normal(0, 0.01, (rows, format.groups)).astype(np.float32), kind)
    scales = scales.view(f"u{format.scale.block_bytes}")
    zeros = rng.integers(0, 1 << format.bits, scales.shape) if format.zero_points else None
    groups = format.column_groups() if format.column_groups else np.arange(format.columns) // format.group
    if format.element == "e4m3":
        codes[codes & 0x7F == 0x7F] = 0  # NaN
        exponent, fraction = codes >> 3 & 15, (codes & 7) / 8
        levels = np.where(exponent, (1 + fraction) * 2.0**exponent / 128, fraction / 64) * np.where(codes >> 7, -1, 1)
    else:
        levels = codes.astype(int) - (1 << format.bits - 1 if zeros is None else zeros[:, groups])
    bits = np.unpackbits(codes[..., None], -1, format.bits, "little").reshape(rows, -1)
    stored = grouped_rows(format, np.packbits(bits, -1, "little"), scales, zeros)
    return stored, levels * gguf.dequantize(scales.view(np.uint8), kind)[:, groups].astype(float)


def act_order(columns, group, seed):
    return lambda: np.random.default_rng(seed).permutation(columns) // group


def stacked(matrices):
    """One weight with these as its experts."""
    parts = tuple(matrix.parts[0] for matrix in matrices)
    return replace(matrices[0], shape=(len(parts), *matrices[0].shape), parts=parts)


def rounded_input(format, x):
    """Tokens as a W8A8 matrix takes them, and otherwise as they are."""
    if not (rounding := getattr(format, "input_rounding", None)):
        return x
    x = x.astype(np.float32)
    low, high = x.min(-1, keepdims=True, initial=0), x.max(-1, keepdims=True, initial=1e-30)
    if rounding.static:
        scale, zero = np.float32(rounding.static())
    elif rounding.symmetric:
        scale, zero = np.maximum(-low, high) / 127.5, 0
    else:
        scale = (high - low) / 255
        zero = np.rint(-128 - low / scale)
    return (np.rint(x / scale + zero).clip(-128, 127) - zero).astype(float) * scale
