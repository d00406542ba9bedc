"""Which products read each norm's output, found by running the model's forward on names in place of numbers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, cast

from skerry.layers.decoder import Decoder
from skerry.ops import Feedforward, Linear, Norm, Ops
from skerry.weights import Weight


@dataclass
class Readers:
    matrices: list[Weight] = field(default_factory=list)
    has_others: bool = False  # whether anything but a product takes the output


def norm_readers(decoder: Decoder) -> dict[Weight, list[Weight]]:
    """By the norm's weight. Only the norms whose outputs go nowhere else are listed."""
    trace = _Trace()
    decoder.forward(cast(Ops[Any], trace))
    return {weight: each.matrices for weight, each in trace.norms.items() if each.matrices and not each.has_others}


class _Trace:
    """A norm's output is its `Readers`. Any other value is one that nothing looks at."""

    def __init__(self) -> None:
        self.norms: dict[Weight, Readers] = {}

    def __getattr__(self, operation: str) -> Callable[..., Readers]:
        return self._other

    def _other(self, *arguments: object, **keywords: object) -> Readers:
        for value in _flattened((*arguments, *keywords.values())):
            if isinstance(value, Readers):
                value.has_others = True
        return Readers()

    def norm(self, x: Readers, norm: Norm) -> Readers:
        self._other(x)
        return self.norms.setdefault(norm.weight, Readers())

    def linear(self, x: Readers, *linears: Linear) -> tuple[Readers, ...]:
        x.matrices += (linear.weight for linear in linears)
        return tuple(Readers() for _ in linears)

    def feedforward(self, x: Readers, feedforward: Feedforward) -> Readers:
        return self.linear(x, feedforward.gate, feedforward.up)[0]

    def experts(self, x: Readers, routes: object, experts: Feedforward) -> Readers:
        return self.feedforward(x, experts)

    def split(self, x: Readers, *widths: int) -> tuple[Readers, ...]:
        return tuple(self._other(x) for _ in widths)

    def merge(self, x: Readers, gates: Readers, streams: int) -> Readers:
        """A channel of the mix is scaled along with that channel of every stream."""
        self._other(gates)
        return x


def _flattened(values: tuple[object, ...] | list[object]) -> Iterator[object]:
    for value in values:
        yield from _flattened(value) if isinstance(value, tuple | list) else (value,)
