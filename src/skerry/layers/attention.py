"""Grouped-query attention with rotary positions."""

from dataclasses import dataclass

from skerry.ops import Heads, Linear, Ops, T


@dataclass(frozen=True)
class Attention:
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    heads: Heads

    def forward(self, ops: Ops[T], x: T) -> T:
        queries, keys, values = ops.linear(x, self.query, self.key, self.value)
        queries = ops.rotate_and_cache(queries, keys, values, self.heads)
        return ops.linear(ops.attend(queries, self.heads), self.output)[0]
