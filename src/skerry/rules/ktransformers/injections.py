"""One `match` and `replace` pair, read and checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from skerry.errors import did_you_mean
from skerry.formats import Format, GroupedScheme, format_named
from skerry.rules.document import Node
from skerry.rules.ktransformers.operators import IPEX, IPEX_FORMATS, KERNELS, MARLIN, Kind, operator_kind
from skerry.rules.schema import read_device, read_folder, read_regex

_THRESHOLD = "per_layer_prefill_intput_threshold"  # their spelling
_USUAL_THRESHOLD = 30_000
_KWARGS = (
    *("generate_device", "prefill_device", "generate_op", "prefill_op", _THRESHOLD, "transfer_map"),
    *("dump_enable", "dump_dir", "num_bits", "group_size", "precision"),
    # These only choose or tune a kernel, or say where its result goes.
    *("backend", "absorb_for_prefill", "out_device", "device", "act_order", "is_k_full", "block_size", "chunck_size"),
    *("stride", "group_max_len"),
)


@dataclass(frozen=True)
class Injection:
    origin: str
    name: str | None  # a regular expression
    match_class: str | None
    recursive: bool
    operator: str
    kind: Kind
    format: Format | GroupedScheme | None
    generate_device: str | None
    prefill_device: str | None
    dump: Path | None
    threshold: int | None  # of a model's operator; 0 keeps prompts on the generating devices
    transfers: Mapping[int, str]  # the device from each of these layers on
    ignored: tuple[str, ...]  # kwargs that no operator reads


def read_injection(node: Node, device_map: Mapping[str, str]) -> Injection:
    given = node.entries("A KTransformers rule", ("match", "replace", "recursive"))
    if "match" not in given or "replace" not in given:
        raise node.error("Every rule of a KTransformers file needs both match and replace.")
    match = given["match"].entries("match", ("name", "class"))
    if not match:
        raise given["match"].error("match needs a name, a class or both.")
    replacement = given["replace"].entries("replace", ("class", "kwargs"))
    operator = replacement["class"].text("class").strip() if "class" in replacement else "default"
    with replacement.get("class", node).blamed():
        kind = operator_kind(operator)
    kwargs = _kwargs(replacement.get("kwargs"))
    generating, prompting = (
        read_device(kwargs[key], key, device_map) if key in kwargs else None
        for key in ("generate_device", "prefill_device")
    )
    if kind == "experts" and generating is None:
        generating = "cpu"
    kernels = [_kernel(kwargs, key, kind) for key in ("generate_op", "prefill_op")]
    if "prefill_op" in kwargs and kernels[1] is None:
        prompting = generating
    return Injection(
        origin=node.origin,
        name=read_regex(match["name"], "name") if "name" in match else None,
        match_class=match["class"].text("class").strip() if "class" in match else None,
        recursive="recursive" not in given or given["recursive"].truth("recursive"),
        operator=operator,
        kind=kind,
        format=_format(kind, kernels[0] or kernels[1], kwargs) if kind in KERNELS else None,
        generate_device=generating,
        prefill_device=prompting,
        dump=_dump(kwargs),
        threshold=_threshold(kwargs) if kind == "model" or _THRESHOLD in kwargs else None,
        transfers=_transfers(kwargs, device_map),
        ignored=tuple(key for key in kwargs if key not in _KWARGS),
    )


def _kwargs(node: Node | None) -> dict[str, Node]:
    """KTransformers passes over the keys that it does not know. One that is nearly a known key is a slip."""
    kwargs = {} if node is None or node.value is None else node.entries("kwargs")
    for key, value in kwargs.items():
        if key not in _KWARGS and get_close_matches(key[:200], _KWARGS, cutoff=0.8):
            raise value.error(f"kwargs has no key {key[:80]!r}.{did_you_mean(key, _KWARGS)}")
    return kwargs


def _is_none(node: Node) -> bool:
    return node.value in (None, "None")


def _kernel(kwargs: Mapping[str, Node], key: str, kind: Kind) -> str | None:
    if key not in kwargs:
        return next(iter(KERNELS[kind])) if kind in KERNELS and key == "generate_op" else None
    if _is_none(kwargs[key]):
        return None
    name, known = kwargs[key].text(key), KERNELS.get(kind) or {**KERNELS["linear"], **KERNELS["experts"]}
    if name not in known:
        raise kwargs[key].error(
            f"Skerry cannot honour the operator {name[:80]} as a {key}.{did_you_mean(name, known)} "
            f"Use one of {', '.join(known)}."
        )
    return name


def _format(kind: Kind, kernel: str | None, kwargs: Mapping[str, Node]) -> Format | GroupedScheme | None:
    name = KERNELS[kind][kernel] if kernel else None
    if name == MARLIN:
        bits = _one_of(kwargs, "num_bits", ("4", "8"))
        group = _one_of(kwargs, "group_size", ("64", "32", "128", "-1"))
        name = f"W{bits}A16_{'CHANNEL' if group == '-1' else f'G{group}'}"
    elif name == IPEX:
        name = IPEX_FORMATS[_one_of(kwargs, "precision", tuple(IPEX_FORMATS))]
    return format_named(name) if name else None


def _one_of(kwargs: Mapping[str, Node], key: str, choices: tuple[str, ...]) -> str:
    """The first is the default."""
    value = kwargs[key].text(key) if key in kwargs else choices[0]
    if value not in choices:
        raise kwargs[key].error(f"Skerry cannot honour a {key} of {value[:80]}. Use {', '.join(choices)}.")
    return value


def _dump(kwargs: Mapping[str, Node]) -> Path | None:
    if "dump_enable" not in kwargs or not kwargs["dump_enable"].truth("dump_enable"):
        return None
    if "dump_dir" not in kwargs:
        raise kwargs["dump_enable"].error("dump_enable needs a dump_dir beside it.")
    return read_folder(kwargs["dump_dir"], "dump_dir")


def _threshold(kwargs: Mapping[str, Node]) -> int:
    if _THRESHOLD not in kwargs:
        return _USUAL_THRESHOLD
    return 0 if _is_none(kwargs[_THRESHOLD]) else kwargs[_THRESHOLD].whole_number(_THRESHOLD)


def _transfers(kwargs: Mapping[str, Node], device_map: Mapping[str, str]) -> dict[int, str]:
    if "transfer_map" not in kwargs or _is_none(kwargs["transfer_map"]):
        return {}
    return {
        layer.whole_number("A key of transfer_map"): read_device(device, "transfer_map", device_map)
        for layer, device in kwargs["transfer_map"].pairs("transfer_map").values()
    }
