"""`skerry.quantize`."""

import sys
from typing import Never

from skerry.api.devices import check_threads
from skerry.api.sources import Source, check_path, open_model
from skerry.engine.arguments import check_choice, check_keywords
from skerry.errors import SkerryError
from skerry.formats import FloatFormat
from skerry.quantization import Summary, quantize_model
from skerry.quantization.exports import checked_request

_OTHER_FORMATS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".onnx", ".npz", ".h5", ".tflite", ".ggml")


def quantize(
    model: Source,
    out: Source,
    *,
    scheme: str | None = None,
    effort: str = "fast",
    format: str | None = None,
    group_size: int | None = None,
    split_size: int | str | None = None,
    card: bool = False,
    force: bool = False,
    threads: int | None = None,
    progress: bool = True,
    **unknown: Never,
) -> Summary:
    """Write `model` to `out`, which appears whole or not at all, and replaces an earlier output only with `force`."""
    check_keywords(unknown, list(quantize.__kwdefaults__ or ()))
    check_path("out", out)
    check_choice("effort", effort, "fast")
    request = checked_request(out, scheme, format, group_size, split_size)  # so that a mistake does not cost a download
    if request.format == "gguf" and (suffix := request.path.suffix).lower() in _OTHER_FORMATS:
        raise SkerryError(f"The output is a GGUF file, but {suffix} names another format. End its name in .gguf.")
    threads = check_threads(threads)
    source = open_model(model)
    summary = quantize_model(
        source,
        out,
        scheme,
        force,
        threads,
        progress,
        format=format,
        group_size=group_size,
        split_size=split_size,
        card=card,
    )
    if progress and not all(isinstance(weight.format, FloatFormat) for weight in source.decoder.weights):
        print("The source was already quantized. Its original weights would give a better result.", file=sys.stderr)
    return summary
