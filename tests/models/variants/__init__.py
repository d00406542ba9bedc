"""The tiny models that the tests run. Each file here has a family's, by name, as an architecture and a config.

A file may also name those of its variants that llama.cpp's converter cannot describe (`NOT_CONVERTIBLE`) and those
that llama.cpp cannot compute (`NOT_IN_LLAMA_CPP`).
"""

import importlib
import pkgutil

_FAMILIES = [importlib.import_module(f"{__name__}.{family.name}") for family in pkgutil.iter_modules(__path__)]

VARIANTS = {name: variant for family in _FAMILIES for name, variant in family.VARIANTS.items()}


def _without(exceptions):
    return [name for family in _FAMILIES for name in family.VARIANTS if name not in getattr(family, exceptions, ())]


CONVERTIBLE, IN_LLAMA_CPP = _without("NOT_CONVERTIBLE"), _without("NOT_IN_LLAMA_CPP")
