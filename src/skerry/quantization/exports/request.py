"""What a user asks of the output, checked as far as that needs no model."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType

from skerry.checkpoints.gguf_names import is_shard_of, shard_names
from skerry.checkpoints.hub import CARD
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
_OTHER_FORMATS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".onnx", ".npz", ".h5", ".tflite", ".ggml")


@dataclass(frozen=True)
class Request:
    path: Path
    format: str  # gguf, gptq, awq or compressed-tensors
    scheme: str  # in its usual spelling, with any group size that was given; or else the format's default
    split_size: int | None = None  # the most bytes in one file
    card: bool = False
    force: bool = False
    for_user: bool = False  # and not for the cache, which needs no licence or card from the hub
    holes: frozenset[str] = frozenset()  # GGUF tensors that will never be read, and so are not written

    @property
    def card_path(self) -> Path:
        if self.format != "gguf":
            return self.path / CARD
        return self.path.parent / f"{self.path.stem if _is_named_gguf(self.path) else self.path.name}.md"

    def takes(self, path: Path) -> bool:
        """Whether writing the output could replace that file, or needs its name."""
        real = Path(os.path.realpath(path))
        if self.split_size and is_shard_of(real.name, self.path.name) and is_same(real.parent, self.path.parent):
            return True
        is_card = self.card and is_same(real, self.card_path)
        return is_card or any(is_same(place, self.path) for place in (real, *real.parents))


def is_same(one: Path, other: Path) -> bool:
    """By any link, or any spelling that the file system takes. Neither need exist."""
    try:
        return one.samefile(other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)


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
    if format is not None:
        format = format.strip().lower().replace("_", "-") if isinstance(format, str) else format
        check_choice("format", format, *OUTPUT_FORMATS)
    if scheme is None:
        is_gguf = format == "gguf" if format else group_size is None or _is_named_gguf(path)
        scheme = "Q4_K_M" if is_gguf else "W4A16"
    scheme, grouped = _scheme_named(str(scheme)), grouped_scheme_named(str(scheme))
    format = format or ("compressed-tensors" if grouped else "gguf")
    if format == "gguf":
        if grouped:
            raise SkerryError(f"GGUF cannot hold {scheme}. Use a scheme such as Q4_K_M, or another --format.")
        if group_size is not None:
            raise SkerryError("GGUF's formats fix their groups. Drop --group-size, or use a scheme such as W4A16.")
        _check_gguf_name(os.fspath(out))
    elif not grouped:
        raise SkerryError(f"{scheme} is a GGUF scheme. With --format {format}, use one such as W4A16.")
    elif _is_named_gguf(path):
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


def _is_named_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def _check_gguf_name(given: str) -> None:
    """As it was typed, since a `Path` drops a closing slash."""
    path = Path(given)
    if given.endswith(("/", os.sep)):
        raise SkerryError(f"The output is a GGUF file, but {given} names a folder. Try {path / 'model.gguf'}.")
    if path.suffix.lower() in _OTHER_FORMATS:
        raise SkerryError(f"The output is a GGUF file, but {path.suffix} names another format. End its name in .gguf.")
    if shard_names(path.name) != [path.name]:
        raise SkerryError(f"{path} is named like a shard. Leave out the numbers; --split-size adds them.")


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
