"""Checked reading of a quantization config."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from skerry.checkpoints.reading import printable
from skerry.errors import SkerryError

V = TypeVar("V")

WHOLE_ROW = 2**31  # as a group's size; no row is longer


class Options(Mapping[str, Any]):
    """One JSON object of the config. A null counts as absent."""

    def __init__(self, values: Mapping[str, Any], origin: str, prefix: str = "") -> None:
        self._values = {key: value for key, value in values.items() if value is not None}
        self._origin, self._prefix = origin, prefix

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def table(self, key: str) -> "Options":
        if not isinstance(values := self.get(key, {}), Mapping):
            self.invalid(key, "a JSON object")
        return Options(values, self._origin, f"{self._prefix}{key}.")

    def tables(self, key: str) -> list["Options"]:
        """The members of an object of objects."""
        outer = self.table(key)
        return [outer.table(name) for name in outer]

    def choice(self, key: str, supported: Sequence[V], default: V | None = None) -> V:
        if (value := self.get(key, default)) is None:
            self.invalid(key, f"one of {_listed(supported)}")
        for known in supported:
            if type(known) is type(value) and known == (value.lower() if isinstance(value, str) else value):
                return known
        self.unsupported(f"{self._prefix}{key} = {_shown(value)}", _listed(supported))

    def flag(self, key: str, default: bool) -> bool:
        return self.choice(key, (True, False), default)

    def group_size(self, key: str, default: int | None = None) -> int:
        size = self.get(key, default)
        if type(size) is not int or not -1 <= size <= WHOLE_ROW:
            self.invalid(key, "a number of columns, or -1")
        return size if size > 0 else WHOLE_ROW

    def block_size(self, key: str) -> tuple[int, int]:
        match self.get(key):
            case [int(rows), int(columns)] if 0 < rows <= WHOLE_ROW and 0 < columns <= WHOLE_ROW:
                return int(rows), int(columns)
        self.invalid(key, "a number of rows and a number of columns")

    def forbid(self, *keys: str) -> None:
        for key in keys:
            if self.get(key):
                self.unsupported(f"{self._prefix}{key} = {_shown(self[key])}", "checkpoints without it")

    def invalid(self, key: str, expected: str) -> NoReturn:
        raise SkerryError(
            f"{self._origin}: {printable(self._prefix + key)} is {_shown(self.get(key))}, but must be {expected}. "
            "Correct it, or download the model again."
        )

    def unsupported(self, what: str, supported: str) -> NoReturn:
        raise SkerryError(
            f"{self._origin}: {printable(what)} is not supported. Supported: {supported}. "
            "Use another build of the model, or the unquantized one with --scheme."
        )


def _shown(value: object) -> str:
    return f"{json.dumps(value):.80}"


def _listed(values: Sequence[object]) -> str:
    return ", ".join(map(_shown, values))
