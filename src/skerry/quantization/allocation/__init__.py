"""Choosing each weight's format so that a model of a given size diverges least."""

from skerry.quantization.allocation.budget import Budget
from skerry.quantization.allocation.losses import estimate_losses

__all__ = ["Budget", "estimate_losses"]
