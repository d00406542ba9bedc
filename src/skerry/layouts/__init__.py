"""Checkpoints that another tool has quantized: each module's tensors, seen as one weight in a format of Skerry's."""

from collections.abc import Mapping
from typing import Any

from skerry.checkpoints import Checkpoint
from skerry.errors import SkerryError
from skerry.weights import Part

__all__ = ["check_quantization", "plain_tensors"]


def check_quantization(config: Mapping[str, Any], origin: str) -> None:
    """Refuse a method or variant that Skerry does not run, given config.json. `origin` names it in messages."""
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise SkerryError(f"{origin}: the quantization method {method} is not supported.")


def plain_tensors(checkpoint: Checkpoint) -> Mapping[str, Part]:
    """Any checkpoint's tensors, with the names and shapes that they had before it was quantized."""
    if checkpoint.kind != "gguf":
        check_quantization(checkpoint.metadata, str(checkpoint.path / "config.json"))
    return checkpoint.tensors
