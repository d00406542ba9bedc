"""The architectures that Skerry runs: every file in `architectures`."""

import importlib
import pkgutil

from skerry.models import architectures
from skerry.models.architecture import Architecture

ARCHITECTURES: tuple[Architecture, ...] = tuple(
    importlib.import_module(f"{architectures.__name__}.{module.name}").ARCHITECTURE
    for module in pkgutil.iter_modules(architectures.__path__)
)
