"""The one exception that users catch."""

from collections.abc import Iterable


class SkerryError(Exception):
    """A fault that the user can put right. The message names the cause and, where there is one, the remedy."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, with a space before it, that names the nearest of `known`; empty if none is near."""
    from difflib import get_close_matches

    spellings = {each.lower(): each for each in known}
    return "".join(f" Did you mean {spellings[near]}?" for near in get_close_matches(name.lower()[:200], spellings, 1))
