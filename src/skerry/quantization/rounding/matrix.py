"""A matrix to stored rows, and what that will cost."""

from collections.abc import Sequence

import numpy as np

from skerry.formats import F32, Format, GroupedFormat, dequantize, grouped_rows
from skerry.quantization.encoder import Encoder
from skerry.quantization.rounding.metric import Metric


def round_matrix(values: np.ndarray, format: Format, metric: Metric | None) -> np.ndarray:
    """float32 [rows, columns] to uint8 [rows, row bytes]. Without a metric, every column counts alike."""
    values = np.ascontiguousarray(values, np.float32)
    if not isinstance(format, GroupedFormat):
        return Encoder(F32, format)(values.view(np.uint8))
    Encoder(F32, F32)(values.view(np.uint8))  # refuses NaN
    padded = np.pad(values, ((0, 0), (0, -format.columns % format.group))).reshape(len(values), -1, format.group)
    low, high, top = np.minimum(padded.min(-1), 0), np.maximum(padded.max(-1), 0), (1 << format.bits) - 1
    reach = 448 if format.element == "e4m3" else top / 2
    steps = (high - low) / top if format.zero_points else np.maximum(high, -low) / reach
    scales = Encoder(F32, format.scale)(np.ascontiguousarray(steps, np.float32).view(np.uint8))
    steps = dequantize(format.scale, scales)
    steps[steps == 0] = 1
    zeros = np.clip(np.rint(-low / steps), 1, top) if format.zero_points else np.full_like(steps, (top + 1) / 2)
    places = padded / steps[..., None]
    if format.element == "e4m3":
        size = np.minimum(abs(places), 448)
        bits = size.view(np.int32)
        normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20
        codes = np.where(size < 2**-6, np.rint(size * 512), normal) + 128 * (places < 0)
    else:
        codes = np.clip(np.rint(places) + zeros[..., None], 0, top)
    codes = codes.astype(np.uint8).reshape(len(values), -1)[:, : format.columns, None]
    planes = np.unpackbits(codes, -1, format.bits, "little").reshape(len(values), -1)
    stream, scales = np.packbits(planes, -1, "little"), scales.view(f"u{format.scale.block_bytes}")
    return grouped_rows(format, stream, scales, zeros if format.zero_points else None)


def expected_errors(values: np.ndarray, formats: Sequence[Format], metric: Metric) -> list[float]:
    """For each format, an estimate of the tr(E H Eᵀ) that `round_matrix` reaches."""
    sample = values[:: max(1, len(values) // 32)]
    errors = [metric.error(dequantize(format, round_matrix(sample, format, metric)) - sample) for format in formats]
    return [error * len(values) / len(sample) for error in errors]
