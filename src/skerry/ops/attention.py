"""Attention over the paged cache."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from skerry.cache.layout import PAGE_TOKENS, KeysAndValues
from skerry.ops.rows import Norm, T
from skerry.weights import Weight


@dataclass(frozen=True)
class Rotation:
    """Rotary position encoding of the first 2 * len(frequencies) channels of each head. There may be none."""

    frequencies: tuple[float, ...]  # radians per position
    interleaved: bool  # whether pair i is channels (2i, 2i + 1) and not (i, i + len(frequencies))
    magnitude: float = 1.0  # multiplies cosines and sines

    def table(self, positions: np.ndarray) -> np.ndarray:
        """float32 [positions, 2, frequencies]: cosines, then sines. Angles round to float32, as in training."""
        angles = positions.astype(np.float32)[:, None] * np.array(self.frequencies, np.float32)
        turns = np.exp(1j * angles.astype(np.float64)) * self.magnitude
        return np.stack((turns.real, turns.imag), 1).astype(np.float32)

    def page_table(self) -> np.ndarray:
        """A `table` that keeps lengths: turns to each token of a page, to the next page, then the tokens' mean turn."""
        turns = replace(self, magnitude=1.0).table(np.arange(PAGE_TOKENS + 1))
        return np.concatenate((turns, turns[:PAGE_TOKENS].mean(0, keepdims=True)))


@dataclass(frozen=True)
class Heads:
    """One attention layer's heads. Query head h reads cached head h // (queries / cache.heads)."""

    queries: int
    cache: KeysAndValues
    rotation: Rotation
    score_scale: float
    query_norm: Norm | None = None  # over each head, before the rotation
    key_norm: Norm | None = None
    window: int | None = None  # a token sees itself and the window - 1 tokens before it
    sinks: Weight | None = None  # for each query head, an unscaled score that joins the softmax and has no value


@dataclass(frozen=True)
class LatentHeads:
    """Heads whose keys and values are linear in one cached latent, so that they attend to the latent itself.

    Each key ends in channels that all heads share. Only those are rotated, and they are cached after the latent.
    """

    heads: Heads  # with one cached head, whose `latent` is set
    norm: Norm  # of the latent
    keys: Weight  # [heads, latent, a key's own channels]: each head's expansion, transposed to apply to its query
    values: Weight  # [heads, value size, latent]


@dataclass(frozen=True)
class Index:
    """Chooses what a token reads: the `blocks` best whole blocks of tokens so far, and the unfinished block.

    A block's key is the mean of its tokens' index keys, normed, and rotated as at its first token. It ranks by the
    sum over index heads of max(query · key, 0); the earlier block wins a tie.
    """

    block_tokens: int
    blocks: int
    query_norm: Norm  # over each index head, before the rotation
    key_norm: Norm


class AttentionOps(Protocol[T]):
    def rotate_and_cache(self, queries: T, keys: T, values: T, heads: Heads) -> T:
        """Norm and rotate queries and keys, cache keys and values in the cache's format, and return the queries."""

    def attend(self, queries: T, heads: Heads) -> T:
        """Causal attention of each token over its own sequence's cache."""

    def attend_latent(self, queries: T, compressed: T, latent: LatentHeads) -> T:
        """Cache `compressed`, which is a latent and then the shared channels, and give each head's mixed values."""

    def attend_indexed(self, queries: T, index_queries: T, index_keys: T, heads: Heads, index: Index) -> T:
        """Cache the index keys, and `attend` to what the index chooses. It uses the heads' rotation."""
