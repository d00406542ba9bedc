"""From what a user calls a model to its checked tree of layers."""

import os

from skerry.checkpoints import open_checkpoint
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


def check_path(name: str, path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise SkerryError(f"{name} must be a string or a path, not {type(path).__name__}.")
