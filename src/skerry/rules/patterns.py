"""Regular expressions from rule files, which must not be able to hang the program."""

import functools
import math
import re
from typing import Any

from skerry.errors import SkerryError

LONGEST_PATTERN = 2000
SEARCH_SECONDS = 1.0
_MOST_REPEATS = 10_000  # the compiler writes counted repeats out, and nested ones multiply


@functools.lru_cache(maxsize=4096)
def compiled(pattern: str) -> Any:
    import regex  # unlike `re`, it can stop a search

    counts = (int(count[:9]) for count in re.findall(r"\{0*([1-9][0-9]*)", re.sub(r"\s", "", pattern)))
    if len(pattern) > LONGEST_PATTERN or math.prod(counts) > _MOST_REPEATS:
        raise SkerryError(
            f"A regular expression may have {LONGEST_PATTERN} characters, and its repeat counts may multiply to "
            f"{_MOST_REPEATS}. Split this one over several rules."
        )
    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError, ValueError, KeyError) as error:
        raise SkerryError(f"{pattern[:80]!r} is not a regular expression: {error}.") from None


def regex_finds(pattern: str, name: str) -> bool:
    try:
        return compiled(pattern).search(name, timeout=SEARCH_SECONDS) is not None
    except (TimeoutError, MemoryError):
        raise SkerryError(
            f"The regular expression {pattern[:80]!r} takes more than {SEARCH_SECONDS:g} s on one name. Simplify it."
        ) from None
