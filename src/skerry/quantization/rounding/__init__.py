"""Rounding a matrix so that its outputs change least on the inputs that calibration saw.

`stage` does it for a model, and `plain` and `pieces` with no calibration. For one matrix, `metric` and `factor` turn
the inputs' moment into error feedback, and `slab` runs the kernels in the remaining modules over some of its rows.

The encoder refines one good scale, which is quick. `scales` tries nearly all that can be stored, which pays only where
the columns' importance is known. Both use the encoder's levels and its packing.
"""

from skerry.quantization.rounding.estimate import expected_errors
from skerry.quantization.rounding.matrix import round_matrix
from skerry.quantization.rounding.metric import Metric

__all__ = ["Metric", "expected_errors", "round_matrix"]
