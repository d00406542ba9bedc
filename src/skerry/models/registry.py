"""The architectures that Skerry runs: every file in `architectures`, and those that other packages declare."""

import importlib
import pkgutil
from collections.abc import Iterable

from skerry.models import architectures
from skerry.models.architecture import Architecture
from skerry.models.settings import Settings

ENTRY_POINT_GROUP = "skerry.architectures"

ARCHITECTURES: tuple[Architecture, ...] = tuple(
    importlib.import_module(f"{architectures.__name__}.{module.name}").ARCHITECTURE
    for module in pkgutil.iter_modules(architectures.__path__)
)


def find_architecture(name: str, settings: Settings) -> Architecture:
    """By its name in the kind of file that `settings` are from. Built-in models never import another package."""

    def names(known: Architecture) -> tuple[str, ...]:
        return (known.gguf_name,) if settings.is_gguf else (known.model_type, *known.aliases)

    def choose(among: Iterable[Architecture]) -> Architecture | None:
        named = [known for known in among if name in names(known)]
        if settings.is_gguf:
            claiming = [known for known in named if known.claims_gguf and known.claims_gguf(settings)]
            named = claiming or [known for known in named if not known.claims_gguf]
        return next(iter(named), None)

    if found := choose(ARCHITECTURES):
        return found
    added, faults = _from_other_packages()
    if found := choose(added):
        return found
    supported = sorted({each for known in (*ARCHITECTURES, *added) for each in names(known)})
    advice = faults or ["If a plugin adds it, install that beside Skerry"]
    settings.unsupported(f"the architecture {name}", ". ".join((", ".join(supported), *advice)))


def _from_other_packages() -> tuple[list[Architecture], list[str]]:
    """Those that load, and a sentence for each that does not."""
    from importlib.metadata import entry_points  # slow to import

    added, faults = [], []
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            loaded = entry.load()
        except Exception as error:
            fault = f"failed to load ({type(error).__name__}: {error})"
        else:
            if isinstance(loaded, Architecture):
                added.append(loaded)
                continue
            fault = "is not an Architecture"
        package = entry.dist.name if entry.dist else entry.module
        faults.append(f"The plugin {entry.name} ({entry.value}) {fault}; repair or uninstall the package {package}")
    return added, faults
