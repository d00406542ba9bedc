"""Checkpoints that another tool has quantized: each module's tensors, seen as one weight in a format of Skerry's."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from skerry.checkpoints import Checkpoint
from skerry.checkpoints.checkpoint import RawType
from skerry.layouts import auto_round, awq, compressed_tensors, fp8, gptq, mxfp4
from skerry.layouts.modules import Layout, Modules
from skerry.layouts.ngram_shards import take_scaled_tables
from skerry.layouts.options import Options
from skerry.weights import Part

__all__ = ["check_quantization", "plain_tensors"]

_METHODS: Mapping[str, Callable[[Options], Layout]] = MappingProxyType(
    {
        "gptq": gptq.read_layout,
        "awq": awq.read_layout,
        "auto-round": auto_round.read_layout,
        "compressed-tensors": compressed_tensors.read_layout,
        "fp8": fp8.read_layout,
        "mxfp4": mxfp4.read_layout,
    }
)


def _layout(config: Mapping[str, Any], origin: str) -> Layout | None:
    outer = Options(config, origin)
    options = outer.table("quantization_config") or outer.table("text_config").table("quantization_config")
    if not options:
        return None
    method = options.get("quant_method", "bitsandbytes" if "load_in_8bit" in options else "(unnamed)")
    if not isinstance(method, str) or method.lower() not in _METHODS:
        options.unsupported(f"the quantization method {method!s:.60}", ", ".join(_METHODS))
    return _METHODS[method.lower()](options)


def check_quantization(config: Mapping[str, Any], origin: str) -> None:
    """Refuse a method or variant that Skerry does not run, given config.json. `origin` names it in messages."""
    _layout(config, origin)


def plain_tensors(checkpoint: Checkpoint) -> Mapping[str, Part]:
    """Any checkpoint's tensors, with each quantized module as one `X.weight` of [..., outputs, inputs].

    The tensors say which modules are quantized, so the config's lists of those that are not go unread.
    """
    if checkpoint.kind == "gguf":
        return checkpoint.tensors
    checkpoint, tables = take_scaled_tables(checkpoint)
    modules = Modules(checkpoint)
    if layout := _layout(checkpoint.metadata, str(checkpoint.path / "config.json")):
        layout(modules)
    for name, part in modules.tensors.items():
        # Integer buffers, such as a table's offsets, are the model's to read.
        if isinstance(part.format, RawType) and (name.endswith(("weight", "bias")) or len(part.shape) > 2):
            modules.refuse(f"{name} is {part.format.name}, and no quantization_config says how to read it")
    return {**modules.tensors, **tables}
