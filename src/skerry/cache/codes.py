"""How the quantized caches round keys and values. docs/cache.md gives the reasons."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np

PAGE_TOKENS = 64
CENTRE_PAGES = 16  # a centre is the mean of this many pages' first keys, and from then on a moving mean
SHARE_ONE = 64  # a key's share of its centre is an int8 in these steps
SMALLEST_SCALE = 1e-30  # anything less counts as zero
_MOST_BITS_IN_Q4 = 5


@dataclass(frozen=True)
class Codes:
    """A vector as signed integers and one bfloat16 scale, after an orthogonal mixing that evens out its channels.

    Codes lie in 16-bit words, with channel c in field c // words of word c % words. Of a 5-bit code that is the upper
    four bits. Its lowest is in extra word w % extra_words, at bit 4 * (w // extra_words) + field, where w is its word.
    """

    size: int
    bits: int  # 8, 5 or 4

    @property
    def padded(self) -> int:
        """The channels after mixing."""
        return -(-self.size // 8) * 8

    @property
    def fields(self) -> int:
        return 2 if self.bits == 8 else 4

    @property
    def words(self) -> int:
        return self.padded // self.fields

    @property
    def extra_words(self) -> int:
        return -(-self.words // 8) * 2 if self.bits == 5 else 0

    @property
    def all_words(self) -> int:
        return self.words + self.extra_words

    @property
    def lowest(self) -> int:
        return -(1 << self.bits - 1)

    @property
    def reaches(self) -> tuple[float, ...]:
        """The codes that the channel of largest magnitude may be scaled to. The one with least squared error wins."""
        return (-127.0,) if self.bits == 8 else tuple(self.lowest * stretch for stretch in (0.93, 1.0, 1.07, 1.17))

    def mixings(self) -> list[tuple[int, np.ndarray]]:
        """In order, each run of channels that is multiplied by these factors and then by a Hadamard matrix.

        A run is a power of two long, so other sizes take two that overlap.
        """
        length = 1 << self.padded.bit_length() - 1
        runs = []
        for first in dict.fromkeys((0, self.padded - length)):
            coins = np.frombuffer(hashlib.shake_128(b"%d" % first).digest(length), np.uint8) & 1
            runs.append((first, np.where(coins, np.float32(-1), np.float32(1)) * np.float32(length**-0.5)))
        return runs


@dataclass(frozen=True)
class CodedHead:
    """One cached head's part of a page: key codes, value codes, their scales, then any shares and float16 centre.

    In latent attention `values` is the latent, and `keys` is the rest of the key. Offsets count 16-bit words.
    """

    keys: Codes
    values: Codes
    centred: bool  # whether a key's codes hold only its difference from a share of the page's centre
    turning: bool = False  # whether the centre turns with each token; if not it is its mean over the page

    @classmethod
    def in_four_bits(cls, key_size: int, value_size: int, centred: bool, turning: bool = False) -> "CodedHead":
        """Errors in keys cost most, so keys take whatever is left of five bits a value."""
        choices = [cls(Codes(key_size, bits), Codes(value_size, 4), centred, turning) for bits in (8, 5, 4)]
        budget = _MOST_BITS_IN_Q4 * (key_size + value_size)
        return next((head for head in choices if 8 * head.bytes_per_token <= budget), choices[-1])

    @property
    def values_at(self) -> int:
        return self.keys.all_words * PAGE_TOKENS

    @property
    def key_scales_at(self) -> int:
        return self.values_at + self.values.all_words * PAGE_TOKENS

    @property
    def value_scales_at(self) -> int:
        return self.key_scales_at + PAGE_TOKENS

    @property
    def shares_at(self) -> int:
        return self.value_scales_at + PAGE_TOKENS

    @property
    def centre_at(self) -> int:
        return self.shares_at + PAGE_TOKENS // 2

    @property
    def bytes_per_token(self) -> int:
        return math.ceil(2 * (self.centre_at + self.keys.size if self.centred else self.shares_at) / PAGE_TOKENS)

    @property
    def page_words(self) -> int:
        return self.bytes_per_token * PAGE_TOKENS // 2
