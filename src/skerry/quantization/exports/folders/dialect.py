"""What tells GPTQ, AWQ and compressed-tensors apart: a quantized module's tensors, and the config that lists them."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from skerry.checkpoints.safetensors_writer import TensorInfo
from skerry.formats import FloatFormat, GroupedFormat, GroupedScheme


@dataclass(frozen=True)
class Listed:
    """Modules that a config must account for, and that have one format."""

    names: Sequence[str]  # in the checkpoint and in readers
    scheme: GroupedScheme | None  # None if they are not quantized
    size: int = 0  # in values
    are_experts: bool = False  # the names are then those of the experts' parent
    fused_name: str | None = None  # in vLLM


class Dialect(ABC):
    quantizes_head = False
    has_short_groups = False
    mixes_schemes = True
    transformers_unpacks = False  # whether it unpacks experts as it stacks them, by one scheme for the whole model
    config_file: str | None = None  # where older readers look for a copy of the config

    def packs(self, shape: tuple[int, int]) -> bool:
        """Whether readers take a quantized matrix of this shape. They pack it in tiles."""
        return all(size % 32 == 0 for size in shape)

    @abstractmethod
    def adapted(self, scheme: GroupedScheme, floats: FloatFormat) -> GroupedScheme:
        """With what the format fixes, for a model whose other weights are `floats`."""

    @abstractmethod
    def tensors(self, module: str, rows: int, format: GroupedFormat) -> list[TensorInfo]: ...

    @abstractmethod
    def arrays(self, stored: np.ndarray, format: GroupedFormat, all_symmetric: bool) -> list[np.ndarray]:
        """The bytes of each of `tensors`, from all the stored rows. `all_symmetric` is about the whole folder."""

    @abstractmethod
    def config(self, listed: Sequence[Listed]) -> Mapping[str, Any]: ...

    @abstractmethod
    def caveats(self, listed: Sequence[Listed]) -> list[str]:
        """Sentences that name the readers which will not load such a folder."""


def commonest_scheme(listed: Sequence[Listed]) -> GroupedScheme:
    values: Counter[GroupedScheme] = Counter()
    for each in listed:
        if each.scheme:
            values[each.scheme] += each.size
    return values.most_common(1)[0][0]


def fields_of(stored: np.ndarray, format: GroupedFormat) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of each row: the codes as uint32 words, the bits of the scales, and the true zero points."""
    words = np.ascontiguousarray(stored[:, : format.scales_offset]).view(np.uint32)
    scales = np.ascontiguousarray(stored[:, format.scales_offset : format.zeros_offset])
    middle = np.full((len(stored), format.groups), 1 << format.bits - 1, np.uint8)
    zeros = stored[:, format.zeros_offset :] if format.zero_points else middle
    return words, scales.view(f"u{format.scale.block_bytes}"), zeros
