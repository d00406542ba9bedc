"""From a quantized model to files: one `Output` for each format."""

import logging

from skerry.checkpoints.hub import fetch_companions
from skerry.errors import SkerryError
from skerry.models import Model
from skerry.quantization.exports.output import Output, Plan, Recipe, Written
from skerry.quantization.exports.request import Request, checked_request
from skerry.quantization.source import source_repository

__all__ = ["Output", "Plan", "Recipe", "Request", "Written", "checked_request", "open_output"]


def open_output(model: Model, request: Request) -> Output:
    """Refuses a model that the format cannot hold, and a destination that cannot or must not be written."""
    output = _output(model, request)
    output.check_destination()
    checkpoint = model.checkpoint
    if request.for_user and checkpoint.kind != "gguf" and (repository := source_repository(checkpoint)):
        try:
            fetch_companions(repository, checkpoint.path)
        except SkerryError:
            logging.getLogger("skerry").warning(
                f"The hub did not give the model card and licence of {repository}, so the output may lack its licence."
            )
    return output


def _output(model: Model, request: Request) -> Output:
    """The writers bring gguf and LLVM, which a cache hit does without."""
    if request.format == "gguf":
        from skerry.quantization.exports.gguf_file import GgufOutput

        return GgufOutput(model, request)
    from skerry.quantization.exports.folders.writer import FolderOutput

    return FolderOutput(model, request)
