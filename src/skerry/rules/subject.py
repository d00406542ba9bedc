"""What rules need to know of a model, and what fitting them to one gives."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from skerry.errors import SkerryError
from skerry.rules.rule import Rule
from skerry.weights import Weight

MATCHING_SECONDS = 20.0


class _Tree(Protocol):
    @property
    def weights(self) -> Sequence[Weight]: ...


class Subject(Protocol):
    """A `models.Model`."""

    @property
    def architecture(self) -> str: ...

    @property
    def decoder(self) -> _Tree: ...


@dataclass(frozen=True)
class Remark:
    """Something in a rule file that does nothing."""

    rule: str  # its origin
    problem: str

    def __str__(self) -> str:
        return f"The rule at {self.rule} {self.problem}"


@dataclass(frozen=True)
class Fitted:
    rules: tuple[Rule, ...] = ()
    remarks: tuple[Remark, ...] = ()


class Patience:
    """Bounds the processor time that all of a file's patterns take together."""

    def __init__(self) -> None:
        self._end = time.thread_time() + MATCHING_SECONDS

    def check(self) -> None:
        if time.thread_time() > self._end:
            raise SkerryError(
                f"Matching took more than {MATCHING_SECONDS:g} s to get this far. Use fewer rules or simpler patterns."
            )


@contextmanager
def blaming(origin: str) -> Iterator[None]:
    try:
        yield
    except SkerryError as error:
        raise SkerryError(f"The rule at {origin}: {error}") from None
