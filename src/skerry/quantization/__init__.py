"""Quantizing a model: to a file of the user's choosing, or once into the cache."""

from skerry.quantization.cached import cached_quantization
from skerry.quantization.quantize import Summary, quantize_model

__all__ = ["Summary", "cached_quantization", "quantize_model"]
