"""Tuning a rounded model block by block, by gradient descent on each block's output error. It needs torch."""

from skerry.quantization.tuning.model import STEPS, tune

__all__ = ["STEPS", "tune"]
