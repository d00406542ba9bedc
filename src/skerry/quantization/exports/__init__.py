"""From a quantized model to files: one `Output` for each format."""

from skerry.models import Model
from skerry.quantization.exports.output import Output, Plan, Recipe, Written
from skerry.quantization.exports.request import Request, checked_request

__all__ = ["Output", "Plan", "Recipe", "Request", "Written", "checked_request", "open_output"]


def open_output(model: Model, request: Request) -> Output:
    """Refuses a model that the format cannot hold, and a destination that cannot or must not be written."""
    from skerry.quantization.exports.gguf_file import GgufOutput  # brings gguf and LLVM, which a cache hit does without

    output = GgufOutput(model, request)
    output.check_destination()
    return output
