"""A matrix to stored rows, and what that will cost."""

from collections.abc import Sequence

import numpy as np

from skerry.formats import F32, FORMATS, FloatFormat, Format, GridFormat, GroupedFormat, dequantize, row_bytes
from skerry.quantization.encoder import Encoder
from skerry.quantization.encoder.encoder import check_peak
from skerry.quantization.rounding.factor import Nesting, independent
from skerry.quantization.rounding.metric import Metric
from skerry.quantization.rounding.slab import Slab, nesting_of

_SLAB_ROWS = 368  # an odd count of cache lines, so that a slab's columns spread over the cache's sets
_SAMPLED_ROWS = 16


def round_matrix(values: np.ndarray, format: Format, metric: Metric | None) -> np.ndarray:
    """float32 [rows, columns] to uint8 [rows, row bytes]. Without a metric, this is the fast, uncalibrated rounding.

    Raises `UnstorableError` for NaN, and for values beyond the format's range.
    """
    values = _checked(values, format, metric)
    if isinstance(format, FloatFormat) or (metric is None and not isinstance(format, GroupedFormat)):
        return Encoder(F32, format)(values.view(np.uint8))
    check_peak(_peak(values), format)
    factor = metric.factor(nesting_of(format)) if metric else independent(np.ones(values.shape[1], np.float32))
    stored = np.empty((len(values), row_bytes(format, values.shape[1])), np.uint8)
    for first in range(0, len(values), _SLAB_ROWS):
        slab = Slab(values[first : first + _SLAB_ROWS], format)
        slab.round(factor, calibrated=metric is not None)
        if metric and factor.feeds_back and not isinstance(format, GridFormat):
            slab.revise(metric)
        stored[first : first + _SLAB_ROWS] = slab.stored()
    return stored


def expected_errors(values: np.ndarray, formats: Sequence[Format], metric: Metric) -> list[float]:
    """For each format, an estimate of the tr(E H Eᵀ) that `round_matrix` reaches on inputs like the calibration's.

    A few rows are rounded, with the pivots standing in for the feedback. A format that cannot hold them gets infinity.
    """
    values = _checked(values, F32, metric)
    peak, columns = _peak(values), values.shape[1]
    check_peak(peak, F32)
    pivots = metric.factor(
        Nesting(256, 32) if columns % 256 == 0 else Nesting(32, 32) if columns % 32 == 0 else Nesting(1, 1)
    ).column_pivots
    sample, shares = _sampled(values, pivots)

    def estimate(format: Format) -> float:
        _checked(sample, format, metric)
        check_peak(peak, format)
        if isinstance(format, FloatFormat):
            errors = (sample - dequantize(format, round_matrix(sample, format, None))).T
            weights = metric.importance
        else:
            slab, weights = Slab(sample, format), pivots
            slab.round(independent(pivots, nesting_of(format).block))
            errors = slab.errors
        return metric.unit * float(weights @ np.square(errors, dtype=np.float64) @ shares)

    return [estimate(format) if len(sample) else 0.0 for format in formats]


def _sampled(values: np.ndarray, importance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows drawn in proportion to their size, which their error follows, and how many rows each stands for."""
    if len(values) <= _SAMPLED_ROWS:
        return values, np.ones(len(values))
    sizes = np.einsum("ij,ij->i", values, values).astype(np.float64) + 1e-30
    gap = sizes.sum() / _SAMPLED_ROWS
    rows = np.searchsorted(sizes.cumsum(), (np.arange(_SAMPLED_ROWS) + 0.5) * gap)
    return values[rows], gap / sizes[rows]


def _checked(values: np.ndarray, format: Format, metric: Metric | None) -> np.ndarray:
    """Kernels check no bounds."""
    columns = values.shape[1]
    if not isinstance(format, GroupedFormat):
        if format.name not in FORMATS:
            Encoder(F32, format)  # which says that it cannot be written
    elif format.column_groups:
        raise ValueError("rounding keeps the columns' own groups, so the format must have no `column_groups`")
    if columns % format.block or (isinstance(format, GroupedFormat) and columns != format.columns):
        raise ValueError(f"rows of {columns} do not divide into blocks of {format.name}")
    if metric and len(metric.importance) != columns:
        raise ValueError(f"a metric of {len(metric.importance)} columns does not suit rows of {columns}")
    return np.ascontiguousarray(values, np.float32)


def _peak(values: np.ndarray) -> float:
    return float(np.maximum(values.max(initial=0), -values.min(initial=0)))
