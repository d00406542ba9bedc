"""What every output format does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

import numpy as np

from skerry.checkpoints.atomic import atomic_file
from skerry.formats import Format, GroupedScheme
from skerry.models import Model
from skerry.quantization.exports.request import Request
from skerry.rules import Rule
from skerry.weights import Weight

Plan: TypeAlias = Mapping[Weight, Format | GroupedScheme]


@dataclass(frozen=True)
class Recipe:
    """How a model was quantized. It is written into the output, so it must hold nothing private, such as a path."""

    scheme: str | None  # None for a measured mix
    settings: Mapping[str, str | int | float] = field(default_factory=dict)  # such as effort, or calibration_tokens
    expert_counts: Sequence[np.ndarray] = ()  # of the tokens that each took, for each layer with experts


@dataclass(frozen=True)
class Written:
    path: Path  # what to load: the file, the first shard or the folder
    size: int  # of all the files, in bytes
    formats: Mapping[str, int]  # how many weights took each, the commonest first


class Output(ABC):
    def __init__(self, model: Model, request: Request) -> None:
        self.model, self.request = model, request

    @abstractmethod
    def check_destination(self) -> None:
        """Refuse a path that cannot or must not be written."""

    @abstractmethod
    def plan(self, rules: Sequence[Rule] = ()) -> Plan:
        """A format for every weight, by the user's rules and then the request's scheme."""

    @abstractmethod
    def candidates(self, weight: Weight) -> Sequence[Format | GroupedScheme]:
        """What a measured mix may give the weight, the smallest first. Empty if it keeps what `plan` gives it."""

    def together(self, weight: Weight) -> Sequence[Weight]:
        """The weights that must have one format with this one, itself included, since readers fuse them."""
        return (weight,)

    @abstractmethod
    def weight_size(self, weight: Weight, format: Format | GroupedScheme) -> int:
        """The bytes of data that it adds to the output. `size` also counts headers, which change a little."""

    @abstractmethod
    def size(self, plan: Plan, recipe: Recipe) -> int:
        """Exactly what `write` will take, in bytes. Refuses a plan that cannot be written."""

    @abstractmethod
    def encoded(self, weight: Weight, format: Format | GroupedScheme) -> Weight:
        """As `rounding.plain.encoded`, with blocks that lie as they will in the output."""

    def encoded_plan(self, plan: Plan) -> dict[Weight, Weight]:
        return {weight: self.encoded(weight, format) for weight, format in plan.items()}

    def moved_columns(self) -> dict[Weight, np.ndarray]:
        """The order of columns in the output, for the weights in which it is not the model's."""
        return {}

    @abstractmethod
    def write(
        self, weights: Mapping[Weight, Weight], recipe: Recipe, threads: int, advance: Callable[[int], None]
    ) -> Written:
        """Everything appears, or nothing. `advance` counts values. A weight that is left out stays as it is stored."""

    def write_card(self, written: Written, recipe: Recipe, measured: Mapping[str, str]) -> Path:
        """`measured` gives each figure by what it is, such as "KL divergence on held-out text"."""
        from skerry.quantization.exports.card import card_text

        text = card_text(self.model, self.request.format, written, recipe, measured).encode(errors="replace")
        with atomic_file(self.request.card_path, len(text), self.request.force) as partial:
            partial.write_bytes(text)
        return self.request.card_path
