"""Regular expressions that come from files, and so must not be able to hang the program or fill its memory."""

import functools
import math
import re
from typing import Any

from skerry.errors import SkerryError

SEARCH_SECONDS = 1.0
_LONGEST_WRITTEN_OUT = 1 << 16
_REPEAT = re.compile(r"\{0*([0-9]{1,9})|\)\+")
_SPECIAL_GROUP = re.compile(r"\(\?(?![:=!]|<[=!]|P<|i[:)])")  # recursion, or a flag that could hide a repeat


def written_out(pattern: str) -> float:
    """At most how long it gets as it is compiled. What must repeat is copied, so nested repeats multiply."""
    return max(len(pattern), 32) * math.prod(1.0 + int(least or 1) for least in _REPEAT.findall(pattern))


@functools.lru_cache(maxsize=1024)
def compiled(pattern: str) -> Any:
    import regex  # unlike `re`, it can stop a search

    if _SPECIAL_GROUP.search(pattern):
        raise SkerryError(f"{pattern[:80]!r} has a special group. Use only (?:, look-arounds and (?i).")
    if written_out(pattern) > _LONGEST_WRITTEN_OUT:
        raise SkerryError(f"The length and the repeat counts of {pattern[:80]!r} multiply to too much. Split it up.")
    try:
        return regex.compile(pattern, cache_pattern=False)
    except Exception as error:  # its parser raises many kinds
        raise SkerryError(f"{pattern[:80]!r} is not a regular expression: {error}.") from None


def regex_finds(pattern: str, name: str) -> bool:
    try:
        return compiled(pattern).search(name, timeout=SEARCH_SECONDS) is not None
    except (TimeoutError, MemoryError):
        raise SkerryError(
            f"The regular expression {pattern[:80]!r} takes more than {SEARCH_SECONDS:g} s on one name. Simplify it."
        ) from None
