"""What users call formats. Rule files store these names, so a name never changes its meaning."""

import re
from typing import Any

from skerry.errors import SkerryError, did_you_mean
from skerry.formats.description import Format, GroupedScheme
from skerry.formats.ggml import FORMATS

GROUPED_NAMES = ("W2A16", "W3A16", "W4A16", "W8A16", "W8A8", "FP8")
_GROUPED = re.compile(
    rf"(?P<kind>{'|'.join(GROUPED_NAMES)})(?:_?G(?P<group>[1-9][0-9]{{0,5}})|_(?P<channel>CHANNEL))?"
    r"(?P<asymmetric>_ASYM)?(?P<static>_STATIC)?"
)
_USUAL_GROUP = 128  # of weight-only integers, as in GPTQ, AWQ and AutoRound. W8A8 and FP8 have a scale for each row


def grouped_scheme_named(name: str) -> GroupedScheme | None:
    """W4A16, W4A16_G64, W4A16_CHANNEL, W4A16_G32_ASYM, W8A8, W8A8_STATIC, FP8 and the like, in any letter case."""
    parts = _GROUPED.fullmatch(name.strip().upper().replace("-", "_"))
    if not parts:
        return None
    kind, weight_only = parts["kind"], parts["kind"].endswith("A16")
    if (parts["static"] and kind != "W8A8") or (parts["asymmetric"] and kind == "FP8"):
        return None
    element: Any = "e4m3" if kind == "FP8" else f"int{kind[1]}"
    group = int(parts["group"]) if parts["group"] else _USUAL_GROUP if weight_only and not parts["channel"] else None
    activations: Any = None if kind != "W8A8" else "static" if parts["static"] else "dynamic"
    return GroupedScheme(element, group, bool(parts["asymmetric"]), activations)


def format_named(name: str) -> Format | GroupedScheme:
    format = FORMATS.get(name.strip().upper().replace("-", "_")) or grouped_scheme_named(name)
    if format is None:
        known = (*FORMATS, *GROUPED_NAMES)
        raise SkerryError(
            f"The number format {name[:80]} is not supported.{did_you_mean(name, known)} "
            f"Supported formats: {', '.join(known)}."
        )
    return format


def format_name(format: Format | GroupedScheme) -> str:
    """The inverse of `format_named`."""
    if not isinstance(format, GroupedScheme):
        return format.name
    kind = "FP8" if format.element == "e4m3" else f"W{format.element[-1]}A{8 if format.activations else 16}"
    group = f"_G{format.group}" if format.group else "_CHANNEL" if kind.endswith("A16") else ""
    return kind + group + "_ASYM" * format.zero_points + "_STATIC" * (format.activations == "static")
