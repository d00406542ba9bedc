"""The one exception that users catch."""

from collections.abc import Collection, Iterable


class SkerryError(Exception):
    """A fault that the user can put right. The message names the cause and, where there is one, the remedy."""


def nearest(name: str, known: Iterable[str]) -> str | None:
    """In any letter case; None if none is near."""
    from difflib import get_close_matches

    spellings = {each.lower(): each for each in known}
    return next((spellings[near] for near in get_close_matches(name.lower()[:200], spellings, 1)), None)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence with a space before it, or nothing."""
    return f" Did you mean {near}?" if (near := nearest(name, known)) else ""


def check_literal(what: str, value: object, choices: Collection[object]) -> None:
    """For a plugin's arguments, where a slip would give another model. Unlike in a user's options, case counts."""
    if value not in choices:
        raise SkerryError(f"{what} is {value!r}. It must be one of {', '.join(map(repr, choices))}.")
