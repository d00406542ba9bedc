"""Skerry quantizes mixture-of-experts language models and runs them on the machine you have."""

from typing import TYPE_CHECKING

from skerry.errors import SkerryError

if TYPE_CHECKING:
    from skerry.api.answering.chat import ChatCompletion, ChatPiece
    from skerry.api.answering.completion import Completion, Piece
    from skerry.api.loading import load
    from skerry.api.model import Model
    from skerry.api.quantizing import quantize

__all__ = ["ChatCompletion", "ChatPiece", "Completion", "Model", "Piece", "SkerryError", "load", "quantize"]

_HOMES = (
    ("ChatCompletion", "answering.chat"),
    ("ChatPiece", "answering.chat"),
    ("Completion", "answering.completion"),
    ("Piece", "answering.completion"),
    ("Model", "model"),
    ("load", "loading"),
    ("quantize", "quantizing"),
)


def __getattr__(name: str) -> object:
    """Names are imported on first use, so that `import skerry` and `skerry --help` are quick."""
    from importlib import import_module

    if name == "__version__":
        return import_module("importlib.metadata").version("skerry")
    if home := dict(_HOMES).get(name):
        return getattr(import_module(f"skerry.api.{home}"), name)
    raise AttributeError(f"module 'skerry' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
