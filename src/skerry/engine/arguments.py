"""Checks on the values that users pass in."""

import re
import sys
from collections.abc import Iterable, Sequence
from numbers import Integral, Real

import numpy as np

from skerry.errors import SkerryError, nearest

_SIZE = re.compile(r"(?P<number>[0-9]{1,18}(\.[0-9]+)?) ?(?P<prefix>[kmgt]?)(?P<unit>ib|b|)")
_LEAST_BARE_SIZE = 1 << 16  # below this, whoever typed it meant a larger unit


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= least and (most is None or number <= most):
            return number
    span = f"of {least} or more" if most is None else f"from {least} to {most}"
    raise SkerryError(f"{name} must be a whole number {span}, not {value!r}.")


def check_number(name: str, value: object, least: float, most: float | None = None) -> None:
    real = isinstance(value, Real) and not isinstance(value, bool)
    # NumPy would narrow the bounds to its own float type, and an int may be too large to widen.
    number = float(value) if real and not isinstance(value, Integral) else value  # type: ignore[arg-type]
    if not (real and least <= number <= (most or sys.float_info.max)):  # type: ignore[operator]
        span = f"of {least:g} or more" if most is None else f"from {least:g} to {most:g}"
        raise SkerryError(f"{name} must be a number {span}, not {value!r}.")


def byte_size(name: str, value: object) -> int:
    """A number of bytes, or a text such as 512MiB or 1.5GB."""
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0:
        return int(value)
    if isinstance(value, str) and (size := _SIZE.fullmatch(value.strip().lower())):
        if not size["prefix"] + size["unit"] and 0 < float(size["number"]) < _LEAST_BARE_SIZE:
            raise SkerryError(f"{name} {value} would be that many bytes. Add a unit, such as MiB or GiB.")
        base = 1000 if size["unit"] == "b" else 1024
        return int(float(size["number"]) * base ** " kmgt".index(size["prefix"] or " "))
    raise SkerryError(f"{name} must be a size, such as 512MiB or 8GiB, not {value!r}.")


def check_flag(name: str, value: object) -> bool:
    if not (isinstance(value, Integral | np.bool_) and value in (0, 1)):
        raise SkerryError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def check_choice(name: str, value: object, *choices: str) -> None:
    if not isinstance(value, str) or value.lower() not in choices:
        raise SkerryError(f"{name} {value!r} is not available. Use {', '.join(choices[:-1])} or {choices[-1]}.")


def check_keywords(given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise SkerryError(f"There is no option {name}. Use {nearest(name, known) or ', '.join(known)}.")
