"""What a user asks of the output, checked as far as that needs no model."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType

from skerry.errors import SkerryError
from skerry.formats import Format, GroupedScheme, format_name, grouped_scheme_named
from skerry.rules.schemes import any_scheme_named
from skerry.user_files import user_path

_HELD = MappingProxyType(
    {
        "gptq": "W2A16, W3A16, W4A16 or W8A16",
        "awq": "W4A16",
        "compressed-tensors": "W2A16, W3A16, W4A16, W8A16, or W8A8 or W8A8_STATIC with no group size",
    }
)
OUTPUT_FORMATS = ("gguf", *_HELD)
_LARGEST_GROUP = 1 << 19


@dataclass(frozen=True)
class Request:
    path: Path
    format: str  # gguf, gptq, awq or compressed-tensors
    scheme: (
        str  # in its usual spelling, with any group size that was given; the format's default where the user gave none
    )
    split_size: int | None = None  # the most bytes in one file
    card: bool = False
    force: bool = False
    for_user: bool = False  # and not for the cache, which needs no licence or card from the hub
    holes: frozenset[str] = frozenset()  # GGUF tensors that will never be read, and so are not written


def checked_request(
    out: str | os.PathLike[str],
    scheme: str | None = None,
    format: str | None = None,
    group_size: int | None = None,
    split_size: int | str | None = None,
    card: bool = False,
    force: bool = False,
) -> Request:
    """The format follows from the scheme where none is given, and the scheme from the format."""
    from skerry.engine.arguments import byte_size, check_choice, whole_number  # these bring LLVM

    path = user_path("out", out)
    named_gguf = path.suffix.lower() == ".gguf"
    if format is not None:
        format = format.strip().lower().replace("_", "-") if isinstance(format, str) else format
        check_choice("format", format, *OUTPUT_FORMATS)
    if scheme is None:
        is_gguf = format == "gguf" if format else group_size is None or named_gguf
        scheme = "Q4_K_M" if is_gguf else "W4A16"
    scheme, grouped = _scheme_named(str(scheme)), grouped_scheme_named(str(scheme))
    format = format or ("compressed-tensors" if grouped else "gguf")
    if format == "gguf":
        if grouped:
            raise SkerryError(f"GGUF cannot hold {scheme}. Use a scheme such as Q4_K_M, or another --format.")
        if group_size is not None:
            raise SkerryError("GGUF's formats fix their groups. Drop --group-size, or use a scheme such as W4A16.")
    elif not grouped:
        raise SkerryError(f"{scheme} is a GGUF scheme. With --format {format}, use one such as W4A16.")
    elif named_gguf:
        raise SkerryError(
            f"{scheme} makes a {format} folder. Drop .gguf from its name, or use a scheme such as Q4_K_M."
        )
    else:
        if group_size is not None:
            size = whole_number("group_size", group_size, -1, _LARGEST_GROUP)
            if names_group(scheme) and grouped.group != (size if size > 0 else None):
                raise SkerryError(f"The scheme {scheme} and --group-size {size} differ. Give only one of them.")
            grouped = replace(grouped, group=size if size > 0 else None)
            scheme = format_name(grouped)
        check_held(format, grouped)
    most = None if split_size is None else whole_number("split_size", byte_size("split_size", split_size), 1)
    return Request(path, format, scheme, most, card, force, for_user=True)


def names_group(scheme: str) -> bool:
    return re.search(r"G\d|CHANNEL", scheme.upper()) is not None


def _scheme_named(name: str) -> str:
    """It has a group just if the user named one, even the usual one."""
    if (grouped := grouped_scheme_named(name)) is None:
        return any_scheme_named(name)
    return format_name(grouped) if names_group(name) else re.sub(r"_G\d+", "", format_name(grouped))


def check_held(format: str, scheme: Format | GroupedScheme) -> None:
    """Refuse what a folder of this format cannot hold, or its readers cannot run."""
    if isinstance(scheme, GroupedScheme) and scheme.element != "e4m3":
        if scheme.activations:
            if format == "compressed-tensors" and not scheme.group and not scheme.zero_points:
                return
        elif format != "awq" or scheme.element == "int4":
            return
    raise SkerryError(
        f"The format {format} cannot hold {format_name(scheme)}. Use {_HELD[format]}, or another --format."
    )
