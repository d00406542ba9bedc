"""Checked reading of hyperparameters, from config.json or from GGUF metadata."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Generic, NoReturn, TypeVar

import numpy as np

from skerry.checkpoints.reading import printable
from skerry.errors import SkerryError

V = TypeVar("V")

_LONGEST_LIST = 4096


@dataclass(frozen=True)
class Kind(Generic[V]):
    """The values that a hyperparameter may take."""

    description: str
    accepts: Callable[[Any], bool]
    convert: Callable[[Any], V]


def count(most: int, least: int = 1) -> Kind[int]:
    return Kind(
        f"a whole number from {least} to {most}",
        lambda value: type(value) in (int, float) and least <= value <= most and value == int(value),
        int,
    )


def number(least: float, most: float = 1e30) -> Kind[float]:
    """The bounds keep a value finite and nonzero in float32. NaN fails the comparison."""
    return Kind(
        f"a number from {least:g} to {most:g}",
        lambda value: type(value) in (int, float) and least <= value <= most,
        float,
    )


def list_of(item: Kind[V], longest: int = _LONGEST_LIST) -> Kind[tuple[V, ...]]:
    def accepts(value: Any) -> bool:
        is_list = isinstance(value, Sequence | np.ndarray) and not isinstance(value, str)
        return is_list and len(value) <= longest and all(map(item.accepts, _items(value)))

    return Kind(
        f"a list of up to {longest} items, each of which is {item.description}",
        accepts,
        lambda value: tuple(map(item.convert, _items(value))),
    )


def _items(value: Sequence[Any] | np.ndarray) -> Any:
    """GGUF's arrays hold NumPy's numbers."""
    return value.tolist() if isinstance(value, np.ndarray) else value


def one_or_list_of(item: Kind[V]) -> Kind[tuple[V, ...]]:
    """For a value that may be given once or for each layer. Read it with `Settings.each_layer`."""
    several = list_of(item)
    return Kind(
        f"{item.description}, or a list of such",
        lambda value: item.accepts(value) or several.accepts(value),
        lambda value: several.convert([value] if item.accepts(value) else value),
    )


SIZE = count(2**31 - 1)
COUNT = count(2**31 - 1, least=0)
POSITIVE = number(1e-30)
MULTIPLIER = number(1e-9, 1e9)  # a few of them may be multiplied together, and still fit a float32
FLAG = Kind("true or false", lambda value: isinstance(value, bool), bool)
TEXT = Kind("a string", lambda value: isinstance(value, str), str)
TABLE = Kind[dict[str, Any]]("a JSON object", lambda value: isinstance(value, Mapping), dict)


@dataclass(frozen=True, eq=False)
class Setting(Generic[V]):
    """A hyperparameter under both of its names. A name is None if that kind of file does not store it."""

    config_key: str | None
    gguf_key: str | None  # without the architecture's prefix
    kind: Kind[V]
    also: tuple[str, ...] = ()  # other spellings in config.json


class Settings:
    """One checkpoint's hyperparameters. What a model reads from here is what its GGUF file will hold."""

    def __init__(
        self,
        values: Mapping[str, Any],
        origin: str,
        gguf_architecture: str | None = None,
        defaults: Mapping[Setting[Any], Any] = MappingProxyType({}),
    ) -> None:
        self._values = values
        self._gguf_architecture = gguf_architecture
        self.origin = origin
        self.used: dict[Setting[Any], Any] = {}
        self._defaults = {self.key(setting): value for setting, value in defaults.items()}
        self._checked: dict[Setting[Any], Any] = {}  # every layer asks again, and a value may be a long list

    @property
    def is_gguf(self) -> bool:
        return self._gguf_architecture is not None

    def key(self, setting: Setting[Any]) -> str | None:
        if self.is_gguf:
            return setting.gguf_key and f"{self._gguf_architecture}.{setting.gguf_key}"
        spellings = (setting.config_key, *setting.also)
        return next((key for key in spellings if key and self._values.get(key) is not None), setting.config_key)

    def peek(self, setting: Setting[V]) -> V | None:
        """The checked value, or None if it is unset, without counting it as used."""
        if setting not in self._checked:
            self._checked[setting] = self._check(setting)
        value: V | None = self._checked[setting]
        return value

    def _check(self, setting: Setting[V]) -> V | None:
        if (key := self.key(setting)) is None:
            return None
        value = self._values.get(key, self._defaults.get(key))  # a null turns a default off, as in transformers,
        if value is None and setting.kind is TABLE:  # except for a table
            value = self._defaults.get(key)
        if value is None:
            return None
        if not setting.kind.accepts(value):
            if self.is_gguf and type(value) in (int, float) and value == 0:  # llama.cpp's "unset"
                return None
            self.damaged(f"{key} is {reprlib.repr(value)}, but must be {setting.kind.description}")
        return setting.kind.convert(value)

    def get(self, setting: Setting[V], fallback: V | None = None) -> V:
        """The checked value. Without a fallback, the checkpoint must have one."""
        value = self.peek(setting)
        if value is None:
            value = fallback
        if value is None:
            self.damaged(f"{self.key(setting)} is not set")
        self.used[setting] = value
        return value

    def each_layer(self, setting: Setting[tuple[V, ...]], layers: int) -> tuple[V, ...] | None:
        """As `peek`, with one item for each layer. Further items belong to layers that predict more tokens."""
        items = self.peek(setting)
        if items is None:
            return None
        if len(items) == 1:
            return items * layers
        if len(items) < layers:
            self.damaged(f"{self.key(setting)} has {len(items)} items, but there are {layers} layers")
        return items[:layers]

    def require(self, setting: Setting[V], *supported: V) -> None:
        """Refuse any other value that the checkpoint states."""
        if (found := self.peek(setting)) not in (None, *supported):
            self.unsupported(f"{self.key(setting)} = {found}", ", ".join(map(str, supported)))

    def record(self, setting: Setting[V], value: V) -> None:
        """Give a GGUF file this value, where it is worked out and not read."""
        self.used[setting] = value

    def damaged(self, fault: str) -> NoReturn:
        raise SkerryError(f"{self.origin}: {printable(fault)}. Correct it, or download or convert the model again.")

    def unsupported(self, what: str, supported: str) -> NoReturn:
        raise SkerryError(f"{self.origin}: {printable(what)} is not supported. Supported: {supported}.")
