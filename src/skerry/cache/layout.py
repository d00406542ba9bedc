"""The shape of the paged cache. A page number means the same run of tokens in every layer."""

import math
from dataclasses import dataclass

PAGE_TOKENS = 64
CACHE_FORMATS = ("f16", "q8", "q4")


@dataclass(frozen=True)
class IndexKeys:
    """What indexed attention ranks tokens by. They are float32, since a rounding can change which tokens are read."""

    layer: int
    size: int


@dataclass(frozen=True)
class KeysAndValues:
    """What one attention layer stores for each token."""

    layer: int
    heads: int
    head_size: int
    latent: int | None = None  # if set, a value is the first this many channels of its key, and is not stored again
    index: IndexKeys | None = None
    format: str = "f16"

    @property
    def value_size(self) -> int:
        return self.latent or self.head_size

    @property
    def entry_shape(self) -> tuple[int, int, int]:
        """A token's keys, then its values if they are stored."""
        return 1 if self.latent else 2, self.heads, self.head_size

    @property
    def bytes_per_token(self) -> int:
        return 2 * math.prod(self.entry_shape) + (4 * self.index.size if self.index else 0)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
