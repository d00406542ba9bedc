"""What each format would cost a matrix, from a few of its rows."""

from collections.abc import Sequence

import numpy as np

from skerry.backends.cpu.vector import best_instruction_set
from skerry.formats import F32, FloatFormat, Format, dequantize
from skerry.quantization.encoder import Encoder
from skerry.quantization.encoder.encoder import check_peak
from skerry.quantization.rounding.factor import Nesting, independent
from skerry.quantization.rounding.matrix import check_shapes, peak_of
from skerry.quantization.rounding.metric import Metric
from skerry.quantization.rounding.slab import Slab, nesting_of

_SAMPLED_ROWS = 16
_USUAL_NESTINGS = (Nesting(256, 32), Nesting(32, 32), Nesting(1, 1))


def expected_errors(values: np.ndarray, formats: Sequence[Format], metric: Metric) -> list[float]:
    """For each format, an estimate of the tr(E H Eᵀ) that `round_matrix` reaches, and which refuses what that would.

    H is the damped moment, so this foretells the error on other text. On the calibration's own it is less.
    """
    values = np.ascontiguousarray(values, np.float32)
    columns, peak, isa = values.shape[1], peak_of(values), best_instruction_set()
    for format in formats:
        check_shapes(columns, format, metric)
        check_peak(peak, format)
    if not formats or not len(values):
        return [0.0] * len(formats)
    # The pivots of one order stand in for the feedback of all: orders differ by a percent or two.
    pivots = metric.factor(next(nesting for nesting in _USUAL_NESTINGS if columns % nesting.block == 0)).column_pivots
    sample, shares = _sampled(values)

    def estimate(format: Format) -> float:
        if isinstance(format, FloatFormat):
            errors = (sample - dequantize(format, Encoder(F32, format, isa)(sample.view(np.uint8)))).T
            importance = metric.importance
        else:
            slab = Slab(sample, format, isa)
            slab.round(independent(pivots, nesting_of(format).block))
            errors, importance = slab.errors, pivots
        return metric.unit * float(importance @ np.square(errors, dtype=np.float64) @ shares)

    return [estimate(format) for format in formats]


def _sampled(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows drawn in proportion to their size, which their error follows, and how many rows each stands for."""
    if len(values) <= _SAMPLED_ROWS:
        return values, np.ones(len(values))
    sizes = np.vecdot(values, values).astype(np.float64) + 1e-30
    gap = sizes.sum() / _SAMPLED_ROWS
    rows = np.searchsorted(sizes.cumsum(), (np.arange(_SAMPLED_ROWS) + 0.5) * gap)
    return values[rows], gap / sizes[rows]
