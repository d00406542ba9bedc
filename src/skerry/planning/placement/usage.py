"""How often each expert is chosen, and how a GGUF file records that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from skerry.layers.decoder import Decoder, find
from skerry.layers.feedforward import RoutedExperts

if TYPE_CHECKING:
    import gguf

_KEY = "skerry.expert_counts"


@dataclass(frozen=True)
class Usage:
    counts: Mapping[int, np.ndarray] = field(default_factory=dict)  # by block: the tokens that went to each expert
    source: str = ""

    def shares(self, block: int, experts: int) -> np.ndarray:
        """They sum to 1, and are even where nothing is known."""
        counts = self.counts.get(block, np.zeros(experts)) + 1.0
        return np.asarray(counts / counts.sum())


def experts_by_block(decoder: Decoder) -> dict[int, int]:
    layers = ((index, find(block, RoutedExperts)) for index, block in enumerate(decoder.blocks))
    return {index: found[0].routing.experts for index, found in layers if found}


def usage_metadata(counts: Sequence[np.ndarray]) -> dict[str, "gguf.GGUFValue"]:
    """GGUF metadata for the tokens that went to each expert, given for each layer with experts in turn."""
    from gguf import GGUFValue, GGUFValueType  # slow to import, and only writers need it

    flat = [int(count) for layer in counts for count in layer]
    return {_KEY: GGUFValue(flat, GGUFValueType.ARRAY, GGUFValueType.UINT64)} if flat else {}


def stored_usage(decoder: Decoder, metadata: Mapping[str, Any]) -> Usage:
    return usage_from(decoder, metadata.get(_KEY), "calibration")


def usage_from(decoder: Decoder, flat: object, source: str) -> Usage:
    """Counts only affect speed, so any that do not suit the model are passed over."""
    sizes = experts_by_block(decoder)
    if not (isinstance(flat, np.ndarray) and flat.dtype.kind == "u" and flat.shape == (sum(sizes.values()),)):
        return Usage()
    return Usage(dict(zip(sizes, np.split(flat, np.cumsum(list(sizes.values()))), strict=False)), source)
