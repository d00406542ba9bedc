"""How much each value's squared error counts."""

import numpy as np

from skerry.backends.cpu.vector import Pointer, Value, fma
from skerry.formats import BlockFormat, GridFormat
from skerry.quantization.encoder.grid import divide

_BASE = 10.0  # a value adds (itself / its sub-block's root mean square)⁴, so only outliers stand out
_FLOOR = 1e-6  # of the mean, so that columns which calibration never reached are still rounded with sense


def usable_importance(importance: np.ndarray) -> np.ndarray | None:
    """As float32 above zero with a mean of 1, or None if it is all zero and so says nothing."""
    if not (np.isfinite(importance) & (importance >= 0)).all():
        raise ValueError("an importance must be finite and not negative")
    mean = importance.mean(dtype=np.float64)
    return np.maximum(importance / mean, _FLOOR).astype(np.float32) if mean else None


def favour_outliers(format: BlockFormat | GridFormat, tile: Pointer, importance: Pointer) -> None:
    """Where nothing is known of the inputs, large values count for more: a model is more easily hurt through them."""
    with tile.k.loop(0, format.block, format.sub_block) as first:
        values = [tile[first + i] for i in range(format.sub_block)]
        squares = values[0] * values[0]
        for x in values[1:]:
            squares = fma(x, x, squares)
        per_mean_square = divide(float(len(values)), squares)
        for i, x in enumerate(values):
            importance[first + i] = outlier_importance(x, per_mean_square)


def outlier_importance(x: Value, per_mean_square: Value) -> Value:
    square = x * x * per_mean_square
    return fma(square, square, _BASE)
