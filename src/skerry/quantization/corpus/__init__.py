"""The text that calibration runs through a model: the user's file, or the one that comes with Skerry."""

from skerry.quantization.corpus.documents import default_files
from skerry.quantization.corpus.sequences import calibration_tokens

__all__ = ["calibration_tokens", "default_files"]
