"""What rules call devices, and `--map-device`, which renames them."""

import re
from collections.abc import Mapping

from skerry.errors import SkerryError, did_you_mean

KINDS = ("cpu", "cuda", "npu", "mps", "xpu", "hpu", "mlu", "musa", "mtia", "xla")  # of torch and its plug-ins
_DEVICE = re.compile(r"(?P<kind>[a-z_][a-z0-9_]{0,30})(?P<index>:[0-9]{1,4})?")


def mapped_device(name: str, device_map: Mapping[str, str]) -> str:
    """`cuda=npu` also takes cuda:1 to npu:1, unless cuda:1 has an entry of its own. `cuda` is `cuda:0`."""
    name = name.strip().lower()
    kind, _, index = name.partition(":")
    if target := device_map.get(name) or device_map.get(f"{kind}:{index or 0}"):
        return target
    if target := device_map.get(kind):
        return f"{target}:{index}" if index and target != "cpu" and ":" not in target else target
    return name


def device_named(name: str) -> str:
    """Only the spelling is checked. Whether this machine has the device is for the loader to say."""
    device = _DEVICE.fullmatch(name.strip().lower())
    if not device or device["kind"] not in KINDS:
        raise SkerryError(
            f"There is no device called {name[:80]!r}.{did_you_mean(name.lower().replace('gpu', 'cuda'), KINDS)} "
            f"The devices are {', '.join(KINDS)}, with or without a number, as in cuda:1."
        )
    return device[0]


def read_device_map(given: object) -> dict[str, str]:
    """From a mapping, or from texts such as `npu=cpu`, in which commas may join several."""
    if isinstance(given, Mapping):
        pairs = [list(pair) for pair in given.items()]
    else:
        texts = given if isinstance(given, list | tuple) else () if given is None else [given]
        pairs = [pair.split("=") for text in texts for pair in str(text).split(",")]
    device_map: dict[str, str] = {}
    for pair in pairs:
        if len(pair) != 2 or not all(
            isinstance(name, str) and _DEVICE.fullmatch(name.strip().lower()) for name in pair
        ):
            raise SkerryError(
                f'map_device takes pairs of devices, as in --map-device npu=cpu or {{"npu": "cpu"}}, not {given!r}.'
            )
        source, target = pair[0].strip().lower(), device_named(pair[1])
        if device_map.setdefault(source, target) != target:
            raise SkerryError(f"map_device sends {source} to both {device_map[source]} and {target}. Give one of them.")
    return device_map
