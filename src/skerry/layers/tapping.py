"""The same layers, showing the inputs and outputs of chosen parts to the host. It needs no more of a backend."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Protocol, cast

import numpy as np

from skerry.layers.decoder import Block, Decoder, Embedding, Head, Layer, find
from skerry.layers.streams import Branch, StreamBlock
from skerry.ops import Convolution, DeltaRule, Feedforward, Heads, Linear, NgramTable, Norm, Ops, Routes, Routing, T
from skerry.ops.attention import Index, LatentHeads
from skerry.weights import Weight

_INSIDE_AN_OPERATION = (Heads, LatentHeads, Index, DeltaRule, Routing)  # their weights have no input of their own


class Watcher(Protocol):
    def see(self, part: str, tensor: str, values: np.ndarray) -> None:
        """`part` is a Hugging Face module's name. The tensor "output" is the last of a part's in each step."""


Watchers = Callable[[Weight], Watcher | None]


def tapped(decoder: Decoder, watchers: Mapping[Weight, Watcher]) -> Decoder:
    def block(layer: Layer) -> Layer:
        if not any(weight in watchers for weight in find(layer, Weight)):
            return layer
        if isinstance(layer, Block):
            layer = replace(layer, attention=whole(layer.attention), feedforward=whole(layer.feedforward))
        elif isinstance(layer, StreamBlock):
            layer = replace(layer, attention=branch(layer.attention), feedforward=branch(layer.feedforward))
        return _Tapped(layer, watchers.get)

    def branch(old: Branch) -> Branch:
        return replace(old, layer=whole(old.layer))

    def whole(layer: Layer) -> Layer:
        """Attention or a block of experts, if all its products are watched or a weight that only it can show."""
        products = {watchers.get(linear.weight) for linear in find(layer, Linear)}
        inner = find(tuple(node for kind in _INSIDE_AN_OPERATION for node in find(layer, kind)), Weight)
        showing = [*(products if len(products) == 1 else ()), *map(watchers.get, inner)]
        name = _module(find(layer, Weight))
        if any(_module(find(each, Weight)) == name for each in find(layer, Feedforward)):  # a plain MLP
            return layer
        for watcher in dict.fromkeys(filter(None, showing)):
            layer = _Whole(layer, name, watcher.see)
        return layer

    embed = _TappedEmbedding(**vars(decoder.embed), watchers=watchers.get)
    head = _TappedHead(**vars(decoder.head), watchers=watchers.get)
    return replace(decoder, embed=embed, blocks=tuple(map(block, decoder.blocks)), head=head)


def _module(weights: list[Weight]) -> str:
    """The innermost that holds them all."""
    levels = zip(*(weight.name.split(".")[:-1] for weight in weights), strict=False)
    return ".".join(level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels))


def _shown(ops: Ops[T], x: T, see: Callable[[str, str, np.ndarray], None], part: str, tensor: str) -> T:
    def show(values: np.ndarray) -> np.ndarray:
        see(part, tensor, values)
        return values

    return ops.on_host(x, show)


@dataclass(frozen=True)
class _Tapped:
    layer: Layer
    watchers: Watchers

    def forward(self, ops: Ops[T], x: T) -> T:
        return self.layer.forward(_tapping(ops, self.watchers), x)


@dataclass(frozen=True)
class _Whole:
    layer: Layer
    name: str
    see: Callable[[str, str, np.ndarray], None]

    def forward(self, ops: Ops[T], x: T) -> T:
        y = self.layer.forward(ops, _shown(ops, x, self.see, self.name, "input"))
        return _shown(ops, y, self.see, self.name, "output")


@dataclass(frozen=True)
class _TappedEmbedding(Embedding):
    watchers: Watchers = field(kw_only=True)

    def forward(self, ops: Ops[T]) -> T:
        return super().forward(_tapping(ops, self.watchers))


@dataclass(frozen=True)
class _TappedHead(Head):
    watchers: Watchers = field(kw_only=True)

    def forward(self, ops: Ops[T], x: T) -> T:
        return super().forward(_tapping(ops, self.watchers), x)


def _tapping(ops: Ops[T], watchers: Watchers) -> Ops[T]:
    return cast(Ops[T], _TappingOps(ops, watchers))


class _TappingOps(Generic[T]):
    def __init__(self, ops: Ops[T], watchers: Watchers) -> None:
        self._ops, self._watchers = ops, watchers

    def __getattr__(self, operation: str) -> Any:
        return getattr(self._ops, operation)

    def embed(self, table: Weight, scale: float) -> T:
        return self._show(self._ops.embed(table, scale), table, "output")

    def embed_ngrams(self, table: NgramTable) -> T:
        return self._show(self._ops.embed_ngrams(table), table, "output")

    def norm(self, x: T, norm: Norm) -> T:
        return self._show(self._ops.norm(self._show(x, norm, "input"), norm), norm, "output")

    def convolve(self, x: T, convolution: Convolution) -> T:
        y = self._ops.convolve(self._show(x, convolution, "input"), convolution)
        return self._show(y, convolution, "output")

    def linear(self, x: T, *linears: Linear) -> tuple[T, ...]:
        for linear in linears:
            x = self._show(x, linear, "input")
        products = self._ops.linear(x, *linears)
        return tuple(self._show(y, linear, "output") for y, linear in zip(products, linears, strict=True))

    def feedforward(self, x: T, feedforward: Feedforward) -> T:
        y = self._ops.feedforward(self._show(x, feedforward, "input"), feedforward)
        return self._show(y, feedforward, "output")

    def experts(self, x: T, routes: Routes[T], experts: Feedforward) -> T:
        self._show(routes.experts, experts, "experts")
        self._show(routes.weights, experts, "weights")
        return self._show(self._ops.experts(self._show(x, experts, "input"), routes, experts), experts, "output")

    def _show(self, x: T, record: object, tensor: str) -> T:
        weights = find(record, Weight)
        is_tied_head = isinstance(record, Linear) and record.weight.role == "embedding"
        for watcher in dict.fromkeys(filter(None, map(self._watchers, weights))):
            x = _shown(self._ops, x, watcher.see, "lm_head" if is_tied_head else _module(weights), tensor)
        return x
