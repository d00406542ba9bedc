"""`skerry.quantize`."""

from skerry.api.devices import check_threads
from skerry.api.sources import Source, check_path, open_model
from skerry.engine.arguments import check_choice
from skerry.quantization import Summary, quantize_model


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
) -> Summary:
    """Write `model` to the GGUF file `out`, which appears whole or not at all, and replaces one only with `force`."""
    check_path("out", out)
    check_choice("effort", effort, "fast")
    check_choice("format", format, "gguf")
    threads = check_threads(threads)
    return quantize_model(open_model(model, str(scheme)), out, scheme, force, threads, progress)
