"""`skerry.quantize`."""

import sys
from pathlib import Path
from typing import Never

from skerry.api.devices import check_threads
from skerry.api.sources import Source, check_path, open_model
from skerry.engine.arguments import check_choice, check_keywords
from skerry.errors import SkerryError
from skerry.formats import FloatFormat
from skerry.quantization import Summary, quantize_model

_OTHER_FORMATS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".onnx", ".npz", ".h5", ".tflite", ".ggml")


def quantize(
    model: Source,
    out: Source,
    *,
    scheme: str = "Q4_K_M",
    effort: str = "fast",
    format: str = "gguf",
    force: bool = False,
    threads: int | None = None,
    progress: bool = True,
    **unknown: Never,
) -> Summary:
    """Write `model` to the GGUF file `out`, which appears whole or not at all, and replaces one only with `force`."""
    check_keywords(unknown, list(quantize.__kwdefaults__ or ()))
    check_path("out", out)
    check_choice("effort", effort, "fast")
    check_choice("format", format, "gguf")
    if (suffix := Path(out).suffix).lower() in _OTHER_FORMATS:
        raise SkerryError(f"The output is a GGUF file, but {suffix} names another format. End its name in .gguf.")
    threads = check_threads(threads)
    source = open_model(model, str(scheme))
    summary = quantize_model(source, out, scheme, force, threads, progress)
    if progress and not all(isinstance(weight.format, FloatFormat) for weight in source.decoder.weights):
        print("The source was already quantized. Its original weights would give a better result.", file=sys.stderr)
    return summary
