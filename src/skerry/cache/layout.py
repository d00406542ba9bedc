"""The shape of the paged cache. A page number means the same run of tokens in every layer."""

import math
from dataclasses import dataclass

from skerry.cache.codes import PAGE_TOKENS as PAGE_TOKENS
from skerry.cache.codes import CodedHead, Codes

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
    biased_keys: bool = False  # if so, a quantized cache allows for keys that lie far from zero

    @property
    def value_size(self) -> int:
        return self.latent or self.head_size

    @property
    def entry_shape(self) -> tuple[int, int, int]:
        """A token's keys, then its values if they are stored."""
        return 1 if self.latent else 2, self.heads, self.head_size

    @property
    def codes(self) -> CodedHead | None:
        """None for float16. Indexed attention reads a few tokens from each of many pages, and so has no centres."""
        if self.format == "f16":
            return None
        key_size, turning = self.head_size - (self.latent or 0), self.biased_keys and not self.index
        if self.format == "q4":
            return CodedHead.in_four_bits(key_size, self.value_size, not self.index, turning)
        return CodedHead(Codes(key_size, 8), Codes(self.value_size, 8), centred=turning, turning=turning)

    @property
    def entry_bytes(self) -> int:
        codes = self.codes
        return self.heads * codes.bytes_per_token if codes else 2 * math.prod(self.entry_shape)

    @property
    def bytes_per_token(self) -> int:
        return self.entry_bytes + (4 * self.index.size if self.index else 0)

    @property
    def page_bytes(self) -> int:
        """This layer's part of a page."""
        return self.bytes_per_token * PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
