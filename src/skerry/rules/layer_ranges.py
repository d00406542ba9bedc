"""Sets of layers as text: `0`, `4-47`, `0-3, 7`, or `12-` for all from there on."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from skerry.errors import SkerryError

_END = 100_000  # past any model's layers
_RANGE = re.compile(r"\s*(?P<first>[0-9]{1,5})\s*(?P<dash>-\s*(?P<last>[0-9]{1,5})?)?\s*")


@dataclass(frozen=True)
class Layers:
    ranges: tuple[range, ...]  # in order, and none touches the next

    @classmethod
    def joining(cls, ranges: Iterable[range]) -> "Layers":
        joined: list[range] = []
        for span in sorted(ranges, key=lambda span: span.start):
            if joined and span.start <= joined[-1].stop:
                joined[-1] = range(joined[-1].start, max(joined[-1].stop, span.stop))
            else:
                joined.append(span)
        return cls(tuple(joined))

    @classmethod
    def of(cls, layers: Iterable[int]) -> "Layers":
        return cls.joining(range(layer, layer + 1) for layer in layers)

    @classmethod
    def parse(cls, text: str) -> "Layers":
        ranges = []
        for piece in text.split(","):
            found = _RANGE.fullmatch(piece)
            last = found and int(found["last"] or (_END - 1 if found["dash"] else found["first"]))
            if found is None or last is None or last < int(found["first"]):
                raise SkerryError(
                    f"layers takes numbers and rising ranges, as in 0, 4-47, [0-3, 7] or 12-, not {piece[:80]!r}."
                )
            ranges.append(range(int(found["first"]), last + 1))
        return cls.joining(ranges)

    def __contains__(self, layer: object) -> bool:
        return any(layer in span for span in self.ranges)

    def __str__(self) -> str:
        return ", ".join(
            str(span.start) if len(span) == 1 else f"{span.start}-{'' if span.stop == _END else span[-1]}"
            for span in self.ranges
        )
