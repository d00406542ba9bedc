"""One short file for each architecture, and what they share to turn a checkpoint into a tree of layers."""

from skerry.models.architecture import Architecture
from skerry.models.builder import Builder
from skerry.models.model import Model, build_model, check_config, check_metadata
from skerry.models.names import Name
from skerry.models.settings import Setting

__all__ = ["Architecture", "Builder", "Model", "Name", "Setting", "build_model", "check_config", "check_metadata"]
