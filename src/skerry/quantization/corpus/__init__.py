"""The text that calibration runs through a model: the user's file, or the one that comes with Skerry."""

from skerry.quantization.corpus.documents import default_files
from skerry.quantization.corpus.sequences import SEQUENCE_TOKENS, calibration_tokens

__all__ = ["SEQUENCE_TOKENS", "calibration_tokens", "default_files"]
