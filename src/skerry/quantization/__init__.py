"""Quantizing a model: to a file of the user's choosing (`quantize`), or once into the cache (`cached`).

`pipeline` takes the steps in order, each of which is a package:

1. `calibration` runs text from `corpus` through the model, and learns what each matrix's inputs are like.
2. `allocation` chooses a format for each weight, to fit a size.
3. `rounding` turns each matrix into stored rows, with the block kernels of `encoder`.
4. `tuning` improves those rows by gradient descent, and `measuring` says how far the result is from the source.
5. `exports` writes a GGUF file or a Hugging Face folder.

The `fast` effort with a named scheme takes only the last, and rounds as it writes.
"""

from skerry.quantization.cached import cached_quantization
from skerry.quantization.quantize import Summary, quantize_model

__all__ = ["Summary", "cached_quantization", "quantize_model"]
