"""What a template gets in place of `[]`, `namespace` and `dict`."""

from collections.abc import Iterable
from typing import Any

import jinja2
from jinja2.utils import Namespace

from skerry.text.sandbox.budget import Budget, check_data

SLOT_BYTES = 64  # of one attribute of a namespace, or one item of a queue


class Queue(list[str]):
    """What `[]` makes: a list that a template may change. Some for Kimi K2 keep call ids in it."""


class ChargedNamespace(Namespace):
    """Its contents can change after it has been measured, so it does not print them."""

    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self._budget = budget  # Namespace hides its own attributes, so only object's look-up finds this

    def __setitem__(self, name: str, value: Any) -> None:
        check_data(value)
        if name.startswith("_"):  # Jinja answers for Python's own attributes from the same place
            raise jinja2.TemplateError(f"a namespace cannot have the attribute {name}")
        if not hasattr(self, name):
            object.__getattribute__(self, "_budget").charge(SLOT_BYTES)
        super().__setitem__(name, value)

    def __repr__(self) -> str:
        return "<Namespace>"


class Dicts:
    """What a template knows as `dict`. Keys can be chosen to collide, so each is timed."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget

    def __call__(self, pairs: Any = (), /, **named: Any) -> dict[Any, Any]:
        return dict(self._budget.keep_each(pairs.items() if isinstance(pairs, dict) else pairs), **named)

    def fromkeys(self, keys: Iterable[Any], value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(self._budget.keep_each(keys), value)
