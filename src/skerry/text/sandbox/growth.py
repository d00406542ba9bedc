"""Refuses, before it runs, a filter or method that would make too much or take too long.

One that is not named here may be quadratic, so it is given only small inputs.
"""

import re
from collections.abc import Mapping, Sequence, Sized
from string import Formatter
from typing import Any

from skerry.text.sandbox.budget import ITEM, Budget, check_size, refuse

MAX_SMALL = 2**12  # characters, whose square is still a size that a value may have

# These only look at their input or pick from it. Measuring it would make a long chat quadratic.
_PICKING = frozenset(
    {
        *("length", "count", "first", "last", "default", "d", "attr", "random"),
        *("get", "items", "keys", "values", "append", "pop", "cycle"),
    }
)
# The result is at most a few times the input.
_LINEAR = frozenset(
    {
        *("string", "safe", "e", "escape", "forceescape", "int", "float", "abs", "truncate", "tojson", "copy"),
        *("lower", "upper", "capitalize", "casefold", "swapcase", "removeprefix", "removesuffix", "partition"),
        *("startswith", "endswith", "find", "index", "isalnum", "isalpha", "isascii", "isdecimal", "isdigit"),
        *("islower", "isnumeric", "isspace", "isupper", "changed"),
    }
)
# These can make an object of each character, in the input or in the path to an attribute.
_ITEMWISE = frozenset(
    {
        *("list", "reverse", "unique", "min", "max", "dictsort"),
        *("map", "select", "reject", "selectattr", "rejectattr"),
    }
)
_PADDING = frozenset({"center", "ljust", "rjust", "zfill", "batch", "slice"})
# These may compare each character of the input with each of the argument's.
_SCANNING = frozenset({"trim", "strip", "lstrip", "rstrip", "rfind", "rindex", "rpartition", "rsplit"})
_LINE_BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
_WIDE = re.compile(r"[*{]|\d{4}")


def check_growth(budget: Budget, name: str, subject: Any, positional: Sequence[Any], named: Mapping[str, Any]) -> None:
    if name in _PICKING:
        return
    arguments = [*positional, *named.values()]
    size, given = budget.size(subject), sum(map(budget.size, arguments))
    number = sum(abs(argument) for argument in arguments if isinstance(argument, int))
    items = len(subject) if isinstance(subject, Sized) else 1
    if name in _SCANNING:
        check_size(size * given // 64)
    match name, subject, positional:
        case "tojson", _, _:
            check_small(name, given + number)  # its output is counted as it is made
        case "split" | "rsplit", str(), [str(separator), *_]:
            check_size(subject.count(separator) * ITEM)
        case "split" | "rsplit" | "title" | "wordcount" | "urlencode", _, _:
            check_size(size * ITEM // 2)
        case "splitlines" | "indent", str(), _:
            check_size(size + sum(map(subject.count, _LINE_BREAKS)) * (ITEM + given + number))
        case "replace", str(), [str(old), str(new), *_]:
            check_size(size + subject.count(old) * len(new))
        case "join", _, _:
            check_size(size + (items + 1) * given)
            check_size(items * ITEM)
        case "format" | "format_map", str(), _:
            _check_format(subject, given, braces=True)
        case "%", _, _:
            _check_format(str(subject), given, braces=False)
        case "sum", _, _ if not arguments:  # so it adds numbers
            pass
        case "sort", _, _:  # it makes a key for each attribute that is named
            check_size(max(size, items * ITEM, given * ITEM) * (1 + str(arguments).count(",")))
        case _ if name in _ITEMWISE:
            check_size(max(items, given) * ITEM)
        case _ if name in _PADDING:
            check_size(max(size, items * ITEM) + number * ITEM)
        case _ if name not in _LINEAR and name not in _SCANNING:
            check_small(name, size + given + number)


def check_small(name: str, characters: int) -> None:
    if characters > MAX_SMALL:
        refuse(f"gives {name} more than {MAX_SMALL:,} characters")


def _check_format(pattern: str, given: int, braces: bool) -> None:
    check_size(len(pattern) + pattern.count("{" if braces else "%") * (given + 2000))
    if braces:
        layouts = [layout or "" for _, _, layout, _ in Formatter().parse(pattern)]
    else:
        layouts = re.findall(r"[%)][-+ #0-9.*]*" if "%(" in pattern else r"%[-+ #0-9.*]*", pattern)
    if any(map(_WIDE.search, layouts)):
        refuse("formats a field that may be wider than 999 characters")
