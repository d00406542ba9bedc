"""A matrix to its stored rows."""

import numpy as np

from skerry.backends.cpu.vector import best_instruction_set
from skerry.formats import F32, FloatFormat, Format, GridFormat, GroupedFormat, row_bytes
from skerry.quantization.encoder import Encoder
from skerry.quantization.encoder.encoder import check_peak, writable
from skerry.quantization.rounding.factor import independent
from skerry.quantization.rounding.metric import Metric
from skerry.quantization.rounding.slab import Slab, nesting_of

_SLAB_ROWS = 368  # an odd count of cache lines, so that a slab's columns spread over the cache's sets


def round_matrix(
    values: np.ndarray, format: Format, metric: Metric | None, guess: np.ndarray | None = None
) -> np.ndarray:
    """float32 [rows, columns] to uint8 [rows, row bytes]. Without a metric, this is the fast, uncalibrated rounding.

    That may have a `guess` at each column's importance. Raises `UnstorableError` for NaN, and for values out of range.
    """
    values = np.ascontiguousarray(values, np.float32)
    columns, isa = values.shape[1], best_instruction_set()
    check_shapes(columns, format, metric)
    if isinstance(format, FloatFormat) or (metric is None and not isinstance(format, GroupedFormat)):
        return Encoder(F32, format, isa)(values.view(np.uint8), guess)
    check_peak(peak_of(values), format)
    guess = np.ones(columns, np.float32) if guess is None else guess
    factor = metric.factor(nesting_of(format)) if metric else independent(guess)
    stored = np.empty((len(values), row_bytes(format, columns)), np.uint8)
    for first in range(0, len(values), _SLAB_ROWS):
        slab = Slab(values[first : first + _SLAB_ROWS], format, isa)
        slab.round(factor, calibrated=metric is not None)
        if metric and factor.feeds_back and not isinstance(format, GridFormat):
            slab.revise(metric)
        stored[first : first + _SLAB_ROWS] = slab.stored()
    return stored


def check_shapes(columns: int, format: Format, metric: Metric | None) -> None:
    """Kernels check no bounds."""
    if not isinstance(format, GroupedFormat):
        writable(format)
    elif format.column_groups:
        raise ValueError("rounding keeps neighbouring columns in a group, so the format can have no `column_groups`")
    if columns % format.block or (isinstance(format, GroupedFormat) and columns != format.columns):
        raise ValueError(f"rows of {columns} do not divide into blocks of {format.name}")
    if metric and len(metric.importance) != columns:
        raise ValueError(f"a metric of {len(metric.importance)} columns does not suit rows of {columns}")


def peak_of(values: np.ndarray) -> float:
    """The largest magnitude, or NaN."""
    return float(np.maximum(values.max(initial=0), -values.min(initial=0)))
