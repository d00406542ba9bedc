"""Skerry's own rule files. Users keep them, so a key or a value may be added here, but never removed or redefined."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from skerry.errors import did_you_mean
from skerry.formats import GGUF_FORMATS, format_named
from skerry.patterns import compiled
from skerry.rules.devices import device_named, mapped_device
from skerry.rules.document import Node
from skerry.rules.layer_ranges import Layers
from skerry.rules.mixes import SCHEMES
from skerry.rules.rule import Match, Rule
from skerry.user_files import user_path
from skerry.weights import Role

_CONDITIONS = ("role", "name", "regex", "gguf_name", "layers")
_SETTINGS = ("format", "device", "generate_device", "prefill_device", "prefill_threshold", "dump", "node")
_LONGEST_NODE_NAME = 255
_LONGEST_PATTERN = 2000
MOST_RULES = 10_000  # counting each combination of a match's lists


def read_own_rules(nodes: Sequence[Node], device_map: Mapping[str, str]) -> tuple[Rule, ...]:
    rules: list[Rule] = []
    for node in nodes:
        rules += itertools.islice(_rules(node, device_map), MOST_RULES + 1)
        if len(rules) > MOST_RULES:
            raise node.error(f"A file may hold {MOST_RULES:,} rules, counting each item of a list. Use patterns.")
    return tuple(rules)


def _rules(node: Node, device_map: Mapping[str, str]) -> Iterator[Rule]:
    """A condition with a list of values gives a rule for each."""
    given = node.entries("A rule", ("match", *_SETTINGS))
    if "match" not in given:
        raise node.error("This rule has no match. To take every part of the model, write `match: {}`.")
    if len(given) == 1:
        raise node.error(f"This rule sets nothing. Give it one of {', '.join(_SETTINGS)}, in line with `match`.")
    settings: dict[str, Any] = {}
    if format := given.get("format"):
        name = format.text("format")
        spelling = name.strip().upper()
        if spelling in SCHEMES and spelling not in GGUF_FORMATS:
            raise format.error(f"{spelling} is a mix of formats. Give it as --scheme, or name one format here.")
        with format.blamed():
            settings["format"] = GGUF_FORMATS.get(spelling) or format_named(name)
    devices = {key: read_device(value, key, device_map) for key, value in given.items() if key.endswith("device")}
    for key in ("generate_device", "prefill_device"):
        settings[key] = devices.get(key, devices.get("device"))
    if threshold := given.get("prefill_threshold"):
        settings["prefill_threshold"] = threshold.whole_number("prefill_threshold")
    if dump := given.get("dump"):
        settings["dump"] = read_folder(dump, "dump")
    if machine := given.get("node"):
        settings["node"] = _node_name(machine)
    return (Rule(match, **settings, origin=node.origin) for match in _matches(given["match"]))


def read_device(node: Node, key: str, device_map: Mapping[str, str]) -> str:
    name = node.text(key)
    with node.blamed():
        return device_named(mapped_device(name, device_map))


def read_folder(node: Node, key: str) -> Path:
    text = node.text(key)
    if text.lower() in ("true", "false", "yes", "no", "on", "off") or not text.isprintable():
        raise node.error(f"{key} takes a folder, such as dumps/, not {text[:80]!r}.")
    if str(folder := user_path(key, text)).startswith("~"):
        raise node.error(f"{text[:80]} starts with the home of a user who does not exist.")
    return folder


def read_regex(node: Node, key: str) -> str:
    pattern = _pattern(node, key)
    with node.blamed():
        compiled(pattern)
    return pattern


def _matches(node: Node) -> Iterator[Match]:
    choices: dict[str, list[Any]] = {}
    for key, value in node.entries("match", _CONDITIONS).items():
        items = value.one_or_more(key)
        if key == "layers":
            text = ",".join(item.text(key) for item in items)
            with value.blamed():
                choices[key] = [Layers.parse(text)]
        else:
            read = _role if key == "role" else read_regex if key == "regex" else _glob
            choices[key] = [read(item, key) for item in items]
    return (Match(**dict(zip(choices, values, strict=True))) for values in itertools.product(*choices.values()))


def _role(node: Node, key: str) -> str:
    role, roles = node.text(key).strip().lower().replace("-", "_"), get_args(Role)
    if role not in roles:
        raise node.error(
            f"There is no role {role[:80]!r}.{did_you_mean(role, roles)} The roles are {', '.join(roles)}."
        )
    return role


def _node_name(node: Node) -> str:
    name = node.text("node").strip()
    if len(name) > _LONGEST_NODE_NAME or not name.isprintable():
        raise node.error(f"node takes the name or the address of one node, not {name[:80]!r}.")
    return name


def _glob(node: Node, key: str) -> str:
    return _pattern(node, key).strip()


def _pattern(node: Node, key: str) -> str:
    if len(node.text(key)) > _LONGEST_PATTERN:
        raise node.error(f"A pattern may have {_LONGEST_PATTERN:,} characters. Split this one over several rules.")
    return node.text(key)
