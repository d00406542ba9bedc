"""One short file for each architecture, and what they share to turn a checkpoint into a tree of layers."""

from skerry.models.model import Model, build_model, check_config, check_metadata

__all__ = ["Model", "build_model", "check_config", "check_metadata"]
