"""What a user asks of the output, checked as far as that needs no model."""

import os
from dataclasses import dataclass
from pathlib import Path

from skerry.errors import SkerryError
from skerry.rules import scheme_named


@dataclass(frozen=True)
class Request:
    path: Path
    format: str  # gguf, gptq, awq or compressed-tensors
    scheme: str  # in its usual spelling, with the group size; the format's default where the user gave none
    split_size: int | None = None  # the most bytes in one file
    card: bool = False
    force: bool = False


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
    from skerry.engine.arguments import byte_size, check_choice  # the engine brings LLVM; a cache hit does without

    path = Path(out).expanduser()
    check_choice("format", format or "gguf", "gguf")
    if group_size is not None:
        raise SkerryError("GGUF's formats have groups of their own. Drop --group-size, or use a scheme such as W4A16.")
    most = None if split_size is None else byte_size("split_size", split_size)
    return Request(path, "gguf", scheme_named("Q4_K_M" if scheme is None else str(scheme)), most, card, force)
