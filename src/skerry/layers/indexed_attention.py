"""Gated attention in which each token reads only the blocks of tokens that a small index chooses for it."""

from dataclasses import dataclass

from skerry.layers.attention import Attention
from skerry.ops import Heads, Linear, Norm, Ops, T
from skerry.ops.attention import Index


@dataclass(frozen=True)
class IndexedAttention:
    query: Linear  # for each head, its query and then the gates of its output
    key: Linear
    value: Linear
    output: Linear
    heads: Heads  # whose cache has an `index`
    index_query: Linear
    index_key: Linear
    index: Index

    def forward(self, ops: Ops[T], x: T) -> T:
        projections = self.query, self.key, self.value, self.index_query, self.index_key
        both, keys, values, index_queries, index_keys = ops.linear(x, *projections)
        queries, gates = ops.split(both, self.heads.cache.head_size, self.heads.cache.head_size)
        queries = ops.rotate_and_cache(queries, keys, values, self.heads)
        mixed = ops.attend_indexed(queries, index_queries, index_keys, self.heads, self.index)
        return ops.linear(ops.gate(mixed, gates, "sigmoid"), self.output)[0]


@dataclass(frozen=True)
class UnindexedAttention:
    """Full attention, for a file that has an index's weights but not its block size. It is right within the budget."""

    attention: Attention
    unused: tuple[Linear | Norm, ...]  # kept so that a quantized copy has them too

    def forward(self, ops: Ops[T], x: T) -> T:
        return self.attention.forward(ops, x)
