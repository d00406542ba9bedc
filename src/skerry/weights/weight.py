"""A model's weight: what it is called, what it is for, and where its bytes lie."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from skerry.formats import Format, dequantize, row_bytes
from skerry.weights.parts import Part, row_count

Role = Literal["embedding", "attention", "router", "expert", "shared_expert", "mlp", "norm", "head"]


@dataclass(frozen=True, eq=False)
class Weight:
    """Holds no numbers. Backends bind their own packed copy to it, by identity, so a tied weight is one object."""

    name: str  # the Hugging Face name, whatever the file's format
    gguf_name: str
    role: Role
    layer: int | None
    shape: tuple[int, ...]  # [size], [rows, columns] or [experts, rows, columns]
    parts: tuple[Part, ...]  # the whole weight, or one part for each expert; all of one format

    @property
    def format(self) -> Format:
        return self.parts[0].format

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * row_bytes(self.format, self.shape[-1])

    def matrices(self) -> Iterator[np.ndarray]:
        """The stored bytes as uint8 [rows, row bytes], once for each expert. A vector is one row."""
        rows = self.shape[-2] if len(self.shape) > 1 else 1
        for part in self.parts:
            yield from (part.rows(first, first + rows) for first in range(0, row_count(part), rows))

    def floats(self) -> np.ndarray:
        """The whole weight as float32: for norms and biases, and for tests."""
        return np.stack([dequantize(self.format, matrix) for matrix in self.matrices()]).reshape(self.shape)
