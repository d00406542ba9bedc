"""The tiny models that the tests run. Each file here has a family's, by name, as an architecture and a config."""

import importlib
import pkgutil

VARIANTS = {
    name: variant
    for family in pkgutil.iter_modules(__path__)
    for name, variant in importlib.import_module(f"{__name__}.{family.name}").VARIANTS.items()
}
