"""From what a user calls a model to its checked tree of layers."""

import os

from skerry.api.capacity import check_context
from skerry.api.devices import Device, choose_device
from skerry.cache.layout import CACHE_FORMATS
from skerry.checkpoints import open_checkpoint
from skerry.engine.arguments import check_choice, whole_number
from skerry.errors import SkerryError
from skerry.models import Model, build_model, check_config, check_metadata
from skerry.rules import scheme_named

Source = str | os.PathLike[str]


def open_model(source: Source, scheme: str | None = None) -> Model:
    """The model as it is stored. `scheme` is only checked, so that a misspelling does not cost a download."""
    check_path("model", source)
    if scheme is not None:
        scheme_named(str(scheme))
    return build_model(open_checkpoint(source, check_config, check_metadata))


def open_with_options(
    source: Source, scheme: str | None, kv: str, context: int | None, threads: int | None, device: str, backend: str
) -> tuple[Model, int | None, Device]:
    """The stored model, the context asked for and the device. What needs no model is checked before a download."""
    check_choice("kv", kv, *CACHE_FORMATS)
    context = None if context is None else whole_number("context", context, 1)
    chosen = choose_device(device, backend, threads)
    stored = open_model(source, scheme)
    check_context(stored.decoder, context)
    return stored, context, chosen


def check_path(name: str, path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise SkerryError(f"{name} must be a string or a path, not {type(path).__name__}.")
