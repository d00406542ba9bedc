"""Chooses the number format of a model's cache."""

from dataclasses import fields, is_dataclass, replace
from typing import Any

from skerry.cache.layout import CACHE_FORMATS, KeysAndValues
from skerry.errors import SkerryError
from skerry.layers.attention import Attention
from skerry.layers.decoder import Decoder
from skerry.weights import Weight


def with_cache_format(decoder: Decoder, kv: str) -> Decoder:
    """The same model, with its keys and values cached as `kv`."""
    if kv not in CACHE_FORMATS:
        raise SkerryError(f"kv is {kv!r}. Choose one of {', '.join(CACHE_FORMATS)}.")
    return replace(decoder, blocks=_rebuilt(decoder.blocks, kv))


def _rebuilt(node: Any, kv: str, biased_keys: bool = False) -> Any:
    """Whatever holds no cache stays the same object, since backends bind some things by identity."""
    if isinstance(node, KeysAndValues):
        return node if node.format == kv else replace(node, format=kv, biased_keys=biased_keys and kv != "f16")
    if isinstance(node, Attention):
        biased_keys = node.key.bias is not None
    if isinstance(node, tuple):
        items = tuple(_rebuilt(item, kv) for item in node)
        return node if all(new is old for new, old in zip(items, node, strict=True)) else items
    if not is_dataclass(node) or isinstance(node, Weight | type):
        return node
    children = {field.name: getattr(node, field.name) for field in fields(node)}
    changed = {name: new for name, old in children.items() if (new := _rebuilt(old, kv, biased_keys)) is not old}
    return replace(node, **changed) if changed else node
