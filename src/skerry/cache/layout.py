"""The shape of the paged cache. A page number means the same run of tokens in every layer."""

from dataclasses import dataclass

PAGE_TOKENS = 64


@dataclass(frozen=True)
class KeysAndValues:
    """What one attention layer stores for each token, as float16."""

    layer: int
    heads: int
    head_size: int

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.heads * self.head_size * 2


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
