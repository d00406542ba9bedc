"""Weights' formats as a short rule file that people can read and edit."""

import re
from collections.abc import Mapping
from pathlib import Path

from skerry.checkpoints.atomic import atomic_file
from skerry.formats import Format, GroupedScheme, format_name
from skerry.rules.layer_ranges import Layers

_IN_A_LAYER = re.compile(r"model\.layers\.(?P<layer>[0-9]+)\.(?P<rest>.+)")


def write_formats(path: Path, formats: Mapping[str, Format | GroupedScheme], force: bool = False) -> None:
    """`formats` is by Hugging Face name. Weights that differ only in their layer share a rule."""
    layers: dict[tuple[str, str], list[int]] = {}
    for name, format in formats.items():
        if found := _IN_A_LAYER.fullmatch(name):
            layers.setdefault((f"model.layers.*.{found['rest']}", format_name(format)), []).append(int(found["layer"]))
        else:
            layers[name, format_name(format)] = []
    text = "".join(_rule(*key, numbers) for key, numbers in layers.items()) or "[]\n"
    with atomic_file(path, len(text), force) as partial:
        partial.write_text(text, encoding="utf-8")


def _rule(name: str, format: str, layers: list[int]) -> str:
    import yaml

    match: dict[str, str | int] = {"name": name}
    if layers:
        match["layers"] = layers[0] if len(layers) == 1 else str(Layers.of(layers))
    return yaml.safe_dump([{"match": match, "format": format}], default_flow_style=None, sort_keys=False, width=1 << 20)
