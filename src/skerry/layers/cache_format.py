"""Chooses the number format of a model's cache."""

from dataclasses import replace
from typing import Any

from skerry.cache.layout import CACHE_FORMATS, KeysAndValues
from skerry.errors import SkerryError
from skerry.layers.attention import Attention
from skerry.layers.decoder import Decoder, find
from skerry.layers.rebuilding import rebuilt


def with_cache_format(decoder: Decoder, kv: str) -> Decoder:
    """The same model, with its keys and values cached as `kv`."""
    if kv not in CACHE_FORMATS:
        raise SkerryError(f"kv is {kv!r}. Choose one of {', '.join(CACHE_FORMATS)}.")
    biased = {layer.heads.cache for layer in find(decoder, Attention) if layer.key.bias}

    def stored(node: Any) -> Any:
        if not isinstance(node, KeysAndValues) or node.format == kv:
            return node
        return replace(node, format=kv, biased_keys=node in biased and kv != "f16")

    return replace(decoder, blocks=rebuilt(decoder.blocks, stored))
