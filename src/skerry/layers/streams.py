"""Gated residual streams (hyper-connections): each branch reads a mix of the streams and adds to every one."""

from dataclasses import dataclass

from skerry.layers.decoder import Layer, StreamMixer
from skerry.ops import Convolution, Linear, NgramTable, Norm, Ops, T


@dataclass(frozen=True)
class Branch:
    norm: Norm  # over each stream
    mixer: StreamMixer
    shares: Linear  # how much of the layer's output each stream takes
    layer: Layer

    def forward(self, ops: Ops[T], x: T) -> T:
        mixed, shares = self.mixer.forward(ops, ops.norm(x, self.norm), self.shares)
        return ops.spread(self.layer.forward(ops, mixed), self.mixer.streams, shares, 2.0, onto=x)


@dataclass(frozen=True)
class NgramEmbedding:
    """Adds a value made from the latest tokens to each stream, as far as the stream agrees with its own key."""

    streams: int
    table: NgramTable
    key: Linear
    value: Linear
    key_norm: Norm  # all three are over each stream
    query_norm: Norm
    convolution_norm: Norm
    convolution: Convolution

    def forward(self, ops: Ops[T], x: T) -> T:
        keys, value = ops.linear(ops.embed_ngrams(self.table), self.key, self.value)
        gates = ops.agreement(ops.norm(keys, self.key_norm), ops.norm(x, self.query_norm), self.streams)
        values = ops.spread(value, self.streams, gates)
        convolved = ops.convolve(ops.norm(values, self.convolution_norm), self.convolution)
        return ops.add(x, ops.add(values, convolved, 1.0), 1.0)


@dataclass(frozen=True)
class StreamBlock:
    ngrams: NgramEmbedding | None
    attention: Branch
    feedforward: Branch

    def forward(self, ops: Ops[T], x: T) -> T:
        x = self.ngrams.forward(ops, x) if self.ngrams else x
        return self.feedforward.forward(ops, self.attention.forward(ops, x))
