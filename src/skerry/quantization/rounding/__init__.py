"""Rounding one matrix so that its outputs change least on the inputs that calibration saw."""

from skerry.quantization.rounding.estimate import expected_errors
from skerry.quantization.rounding.matrix import round_matrix
from skerry.quantization.rounding.metric import Metric

__all__ = ["Metric", "expected_errors", "round_matrix"]
