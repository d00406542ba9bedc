"""Rounding a matrix so that its outputs change least. `stage` does it for a model, and `plain` without calibration."""

from skerry.quantization.rounding.estimate import expected_errors
from skerry.quantization.rounding.matrix import round_matrix
from skerry.quantization.rounding.metric import Metric

__all__ = ["Metric", "expected_errors", "round_matrix"]
