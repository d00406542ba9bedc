"""Rules as a short file that people can read and edit."""

import os
import re
from collections.abc import Container, Iterable
from dataclasses import replace

from skerry.checkpoints.atomic import atomic_file
from skerry.formats import format_name
from skerry.rules.layer_ranges import Layers
from skerry.rules.rule import Match, Rule
from skerry.user_files import user_path

_IN_A_LAYER = re.compile(r"(?P<blocks>model\.layers|blk)\.(?P<layer>[0-9]+)\.(?P<rest>[^*?\[]+)")
_BY_ENDING = re.compile(r"(?:[^*?\[]*\*)?(?P<ending>[^*?\[]+)")


def write_rules(path: str | os.PathLike[str], rules: Iterable[Rule], force: bool = False) -> None:
    """Rules that differ only in their layers become one, wherever that leaves their effect the same."""
    text = "".join(map(_spelt, _merged(rules))) or "[]\n"
    with atomic_file(user_path("save_rules", path), len(text), force) as partial:
        partial.write_text(text, encoding="utf-8")


def _merged(rules: Iterable[Rule]) -> list[Rule]:
    merged: list[Rule] = []
    for rule in (replace(each, match=match) for each in rules for match in _with_layers_apart(each.match)):
        for index in reversed(range(len(merged))):
            earlier = merged[index]
            ours, theirs = rule.match.layers, earlier.match.layers
            if ours is not None and theirs is not None and _in_layers(earlier, ours) == rule:
                merged[index] = _in_layers(earlier, Layers.joining(Layers.of(ours).ranges + Layers.of(theirs).ranges))
                break
            if not _are_disjoint(earlier.match, rule.match):
                merged.append(rule)
                break
        else:
            merged.append(rule)
    return merged


def _in_layers(rule: Rule, layers: Container[int]) -> Rule:
    return replace(rule, match=replace(rule.match, layers=layers))


def _with_layers_apart(match: Match) -> list[Match]:
    """The same, with a layer's number moved from the name to `layers`."""
    if match.stored is not None or match.vector is not None:
        raise ValueError("Rule files cannot match on a weight's stored format or shape.")
    if match.among is not None:
        named = (replace(match, among=None, name=name) for name in sorted(match.among))
        return [each for one in named for each in _with_layers_apart(one)]
    layers = None if match.layers is None else Layers.of(match.layers)
    names = {"name": match.name, "gguf_name": match.gguf_name}
    for key, name in names.items():
        if (found := _IN_A_LAYER.fullmatch(name or "")) and (layers is None or int(found["layer"]) in layers):
            names[key], layers = f"{found['blocks']}.*.{found['rest']}", Layers.parse(found["layer"])
    if layers is not None and not layers.ranges:
        return []
    return [replace(match, name=names["name"], gguf_name=names["gguf_name"], layers=layers)]


def _are_disjoint(a: Match, b: Match) -> bool:
    """True only if no weight of any model can meet both."""
    return (
        bool(a.role and b.role and a.role != b.role)
        or (a.layers is not None and b.layers is not None and not Layers.of(a.layers).overlaps(Layers.of(b.layers)))
        or _end_differently(a.gguf_name, b.gguf_name)
        or _end_differently(a.name, b.name)
    )


def _end_differently(a: str | None, b: str | None) -> bool:
    first, second = _BY_ENDING.fullmatch(a or ""), _BY_ENDING.fullmatch(b or "")
    if not first or not second:
        return False
    return not (first["ending"].endswith(second["ending"]) or second["ending"].endswith(first["ending"]))


def _spelt(rule: Rule) -> str:
    import yaml

    match, one_device = rule.match, rule.generate_device == rule.prefill_device
    layers = None if match.layers is None else str(match.layers)
    conditions = {
        "role": match.role,
        "name": match.name,
        "regex": match.regex,
        "gguf_name": match.gguf_name,
        "layers": int(layers) if layers and layers.isdigit() else layers,
    }
    entries = {
        "match": {key: value for key, value in conditions.items() if value is not None},
        "format": rule.format and format_name(rule.format),
        "device" if one_device else "generate_device": rule.generate_device,
        "prefill_device": None if one_device else rule.prefill_device,
        "prefill_threshold": rule.prefill_threshold,
        "dump": rule.dump and os.path.join(rule.dump, ""),  # noqa: PTH118
        "node": rule.node,
    }
    given = {key: value for key, value in entries.items() if value is not None}
    return yaml.safe_dump([given], default_flow_style=None, sort_keys=False, allow_unicode=True, width=1 << 20)
