"""A checkpoint once its headers are read: metadata, and where each tensor lies."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from skerry.formats import Format, row_bytes


@dataclass(frozen=True)
class StoredTensor:
    """A run of bytes in a file. Its reader has checked that the file holds all of them."""

    name: str  # as the file names it
    format: Format
    shape: tuple[int, ...]  # outermost first, as NumPy orders it
    path: Path
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * row_bytes(self.format, self.shape[-1])

    def read(self) -> np.ndarray:
        """A read-only map of the bytes, as uint8 [*shape[:-1], row bytes]. Dropping it gives the memory back."""
        shape = (*self.shape[:-1], row_bytes(self.format, self.shape[-1]))
        return np.asarray(np.memmap(self.path, np.uint8, "r", self.offset, shape))


@dataclass(frozen=True)
class Checkpoint:
    kind: Literal["gguf", "huggingface"]
    path: Path  # the (first) GGUF file, or the folder
    metadata: Mapping[str, Any]  # GGUF's keys and values, or config.json
    tensors: Mapping[str, StoredTensor]
