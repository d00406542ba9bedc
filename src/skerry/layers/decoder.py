"""A whole model: `embed`, `blocks` and `head`, runnable over any range of blocks."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Protocol, TypeVar

from skerry.cache.layout import KeysAndValues
from skerry.cache.state import RecurrentState
from skerry.ops import Linear, Norm, Ops, T
from skerry.weights import Weight

Found = TypeVar("Found")


class Layer(Protocol):
    def forward(self, ops: Ops[T], x: T) -> T: ...


@dataclass(frozen=True)
class Embedding:
    table: Weight
    scale: float = 1.0
    streams: int = 1  # residual streams, each of which starts as the token's row

    def forward(self, ops: Ops[T]) -> T:
        x = ops.embed(self.table, self.scale)
        return ops.spread(x, self.streams) if self.streams > 1 else x


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    attention: Layer
    feedforward_norm: Norm
    feedforward: Layer
    branch_scale: float = 1.0

    def forward(self, ops: Ops[T], x: T) -> T:
        x = ops.add(x, self.attention.forward(ops, ops.norm(x, self.attention_norm)), self.branch_scale)
        return ops.add(x, self.feedforward.forward(ops, ops.norm(x, self.feedforward_norm)), self.branch_scale)


@dataclass(frozen=True)
class StreamMixer:
    """Makes one row of several residual streams, with a gate on each channel that is a low-rank function of all."""

    streams: int
    down: Linear
    up: Linear

    def forward(self, ops: Ops[T], x: T, *others: Linear) -> tuple[T, ...]:
        """The mix, then any other products of `x`, which share a pass with its own."""
        low, *products = ops.linear(x, self.down, *others)
        (gates,) = ops.linear(ops.gate(low, low, "sigmoid"), self.up)
        return ops.merge(x, gates, self.streams), *products


@dataclass(frozen=True)
class Head:
    norm: Norm
    projection: Linear
    mixer: StreamMixer | None = None

    def forward(self, ops: Ops[T], x: T) -> T:
        x = ops.norm(ops.outputs(x), self.norm)
        return ops.linear(self.mixer.forward(ops, x)[0] if self.mixer else x, self.projection)[0]


@dataclass(frozen=True)
class Decoder:
    embed: Embedding
    blocks: tuple[Layer, ...]
    head: Head
    context: int  # the longest sequence that the model was made for

    @property
    def vocabulary(self) -> int:
        return self.embed.table.shape[0]

    @property
    def state_width(self) -> int:
        """Floats that a token carries from block to block. Only the blocks know what they mean."""
        return self.embed.table.shape[1] * self.embed.streams

    @property
    def weights(self) -> list[Weight]:
        return find(self, Weight)

    @property
    def cache_bytes_per_token(self) -> int:
        return sum(cache.bytes_per_token for cache in find(self, KeysAndValues))

    @property
    def state_bytes_per_sequence(self) -> int:
        return sum(state.bytes_per_sequence for state in find(self, RecurrentState))

    def layers_of(self, blocks: range) -> tuple[object, ...]:
        """The blocks, with the embedding and the head where they start or end the model."""
        embed, head = [self.embed] * (blocks.start == 0), [self.head] * (blocks.stop == len(self.blocks))
        return (*embed, *self.blocks[blocks.start : blocks.stop], *head)

    def forward(self, ops: Ops[T], blocks: range | None = None, state: T | None = None) -> T:
        """Run `blocks` (all by default), after `embed` unless given a state, then `head` if they end the model."""
        blocks = range(len(self.blocks)) if blocks is None else blocks
        x = self.embed.forward(ops) if state is None else state
        for index in blocks:
            x = self.blocks[index].forward(ops, x)
        return self.head.forward(ops, x) if blocks.stop == len(self.blocks) else x


def find(tree: object, kind: type[Found]) -> list[Found]:
    """Every distinct `kind` in a tree of layers, in the order of the fields."""

    def walk(node: object) -> Iterator[Found]:
        if isinstance(node, kind):
            yield node
        elif isinstance(node, tuple):
            for item in node:
                yield from walk(item)
        elif is_dataclass(node) and not isinstance(node, Weight):
            for field in fields(node):
                yield from walk(getattr(node, field.name))

    return list(dict.fromkeys(walk(tree)))
