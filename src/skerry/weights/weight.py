"""A model's weight: what it is called, what it is for, and where its bytes lie."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from skerry.formats import Format, row_bytes
from skerry.weights.parts import Part, all_floats, row_count, row_run

Role = Literal[
    "embedding", "attention", "router", "expert", "shared_expert", "mlp", "norm", "head", "streams", "ngrams"
]


@dataclass(frozen=True, eq=False)
class Weight:
    """Holds no numbers. Backends bind their own packed copy to it, by identity, so a tied weight is one object."""

    name: str  # the Hugging Face name, whatever the file's format
    gguf_name: str
    role: Role
    layer: int | None
    shape: tuple[int, ...]  # [size], [rows, columns] or [experts, rows, columns]
    parts: tuple[Part, ...]  # the whole weight, or one for each expert or shard, each in a format of its own

    @property
    def format(self) -> Format:
        """Of the first part. To decode a part's rows, use that part's format."""
        return self.parts[0].format

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(row_count(part) * row_bytes(part.format, self.shape[-1]) for part in self.parts)

    @property
    def stays_in_file(self) -> bool:
        """Whether steps read its rows from the checkpoint, so that no backend loads it."""
        return self.role == "ngrams"

    def member(self, index: int, shape: tuple[int, ...]) -> Part:
        """One of the arrays of this shape that the weight stacks, such as an expert's matrix or its bias."""
        place, start = divmod(index * math.prod(shape[:-1]), row_count(self.parts[0]))
        return row_run(self.parts[place], start, shape)

    def floats(self) -> np.ndarray:
        """The whole weight as float32: for norms and biases, and for tests."""
        return np.concatenate([all_floats(part) for part in self.parts]).reshape(self.shape)
