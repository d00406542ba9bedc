"""The layers that architectures share, each built from a checkpoint's settings and tensors."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from skerry.cache.layout import KeysAndValues
from skerry.layers.attention import Attention
from skerry.layers.decoder import Block, Decoder, Embedding, Head, Layer
from skerry.layers.feedforward import Mlp, RoutedExperts
from skerry.models import hyperparameters as hp
from skerry.models import names
from skerry.models.names import FeedforwardNames, Name
from skerry.models.rope import Rope, read_rope
from skerry.models.settings import Setting, Settings
from skerry.models.tensors import Tensors
from skerry.ops import Feedforward, Heads, Linear, Norm, Rotation, Routing
from skerry.weights import Weight, computed, picked_rows

_LONGEST_CONTEXT = 1 << 24  # beyond it, neighbouring positions are the same float32


class Builder:
    def __init__(self, settings: Settings, tensors: Tensors, gguf_interleaves: bool) -> None:
        self.settings = settings
        self.tensors = tensors
        self._gguf_interleaves = gguf_interleaves
        self.gguf_forms: dict[Weight, Callable[[Weight], Weight]] = {}  # how to rearrange weights when writing GGUF

    @cached_property
    def width(self) -> int:
        return self.settings.get(hp.WIDTH)

    @cached_property
    def head_size(self) -> int:
        if self.settings.peek(hp.HEAD_SIZE) is None:
            self._check_multiple(hp.WIDTH, hp.QUERY_HEADS)
        size = self.settings.get(hp.HEAD_SIZE, self.width // self.settings.get(hp.QUERY_HEADS))
        if (value_size := self.settings.get(hp.VALUE_SIZE, size)) != size:
            self.settings.unsupported(f"a value size of {value_size} with a key size of {size}", "equal sizes")
        return size

    @cached_property
    def rope(self) -> Rope:
        return read_rope(self.settings, self.tensors, self.head_size)

    @cached_property
    def rotation(self) -> Rotation:
        interleaved = self._gguf_interleaves and self.settings.is_gguf
        return Rotation(tuple(self.rope.frequencies.tolist()), interleaved, self.rope.magnitude)

    def norm(self, name: Name, layer: int | None) -> Norm:
        return Norm(self.tensors.weight(name, layer, (self.width,)), self.settings.get(hp.NORM_EPSILON))

    def linear(self, name: Name, layer: int, shape: tuple[int, ...], biased: bool | None = False) -> Linear:
        """With `biased` None, as for GGUF files, which have no setting for it, a bias is used if it is there."""
        if biased is None:
            biased = self.tensors.has(name, layer, "bias")
        weight = self.tensors.weight(name, layer, shape)
        return Linear(weight, self.tensors.weight(name, layer, shape[:-1], "bias") if biased else None)

    def attention(self, layer: int, score_scale: float | None = None) -> Attention:
        self._check_full_causal_attention()
        queries, size, rotation = self.settings.get(hp.QUERY_HEADS), self.head_size, self.rotation
        cached = self.settings.get(hp.CACHED_HEADS, queries)
        self._check_multiple(hp.QUERY_HEADS, hp.CACHED_HEADS)
        biased = self.settings.peek(hp.ATTENTION_BIAS)
        query = self.linear(names.QUERY, layer, (queries * size, self.width), biased)
        key = self.linear(names.KEY, layer, (cached * size, self.width), biased)
        value = self.linear(names.VALUE, layer, (cached * size, self.width), biased)
        output = self.linear(names.ATTENTION_OUTPUT, layer, (self.width, queries * size), biased)
        if self._gguf_interleaves and not self.settings.is_gguf:
            for weight in filter(None, (query.weight, query.bias, key.weight, key.bias)):
                self.gguf_forms[weight] = self._interleaved
        heads = Heads(queries, KeysAndValues(layer, cached, size), rotation, score_scale or size**-0.5)
        return Attention(query, key, value, output, heads)

    def mlp(self, layer: int, biased: bool | None = False) -> Mlp:
        return Mlp(self._feedforward(names.MLP, layer, (), biased))

    def routed_experts(self, layer: int, router: Name, experts: FeedforwardNames) -> RoutedExperts:
        routing = Routing(self.settings.get(hp.EXPERTS), self.settings.get(hp.ACTIVE_EXPERTS))
        if routing.active > routing.experts:
            key = self.settings.key(hp.ACTIVE_EXPERTS)
            self.settings.damaged(f"{key} is {routing.active}, but there are only {routing.experts} experts")
        logits = self.linear(router, layer, (routing.experts, self.width))
        return RoutedExperts(logits, routing, self._feedforward(experts, layer, (routing.experts,), False))

    def block(self, layer: int, attention: Layer, feedforward: Layer, scale: float = 1.0) -> Block:
        before, between = self.norm(names.ATTENTION_NORM, layer), self.norm(names.FEEDFORWARD_NORM, layer)
        return Block(before, attention, between, feedforward, scale)

    def decoder(self, block: Callable[[int], Block], embedding_scale: float = 1.0, logit_scale: float = 1.0) -> Decoder:
        table, projection = self._embedding_and_head()
        blocks = tuple(map(block, range(self.settings.get(hp.LAYERS))))
        head = Head(self.norm(names.HEAD_NORM, None), Linear(projection, scale=logit_scale))
        context = min(self.settings.get(hp.CONTEXT), _LONGEST_CONTEXT)
        return Decoder(Embedding(table, embedding_scale), blocks, head, context)

    def _interleaved(self, weight: Weight) -> Weight:
        order = np.arange(weight.shape[0]).reshape(-1, 2, self.head_size // 2).swapaxes(1, 2).ravel()
        (part,) = weight.parts
        moved = picked_rows(part, order) if len(weight.shape) > 1 else computed(part, weight.shape, lambda x: x[order])
        return replace(weight, parts=(moved,))

    def _embedding_and_head(self) -> tuple[Weight, Weight]:
        """As in transformers and llama.cpp, a stored head is used even if the config ties it to the embedding."""
        stored = self.tensors.shape(f"{names.EMBEDDING.gguf}.weight")  # older GGUF files do not state the vocabulary
        shape = (self.settings.get(hp.VOCABULARY, stored[0] if stored else None), self.width)
        may_tie = self.settings.get(hp.TIED_HEAD, self.settings.is_gguf)
        if may_tie and not (self.tensors.has(names.EMBEDDING) and self.tensors.has(names.HEAD)):
            # A writer that drops duplicates may have kept either name.
            table = self.tensors.weight(
                replace(names.EMBEDDING, also=(f"{names.HEAD.huggingface}.weight",)), None, shape
            )
            return table, table
        return self.tensors.weight(names.EMBEDDING, None, shape), self.tensors.weight(names.HEAD, None, shape)

    def _feedforward(
        self, parts: FeedforwardNames, layer: int, stack: tuple[int, ...], biased: bool | None
    ) -> Feedforward:
        if (activation := self.settings.peek(hp.ACTIVATION)) not in (None, "silu", "swish", "swiglu"):
            self.settings.unsupported(f"the activation {activation}", "silu")
        inner = self.settings.get(hp.FEEDFORWARD_WIDTH)
        return Feedforward(
            self.linear(parts.gate, layer, (*stack, inner, self.width), biased),
            self.linear(parts.up, layer, (*stack, inner, self.width), biased),
            self.linear(parts.down, layer, (*stack, self.width, inner), biased),
        )

    def _check_full_causal_attention(self) -> None:
        if self.settings.peek(hp.CAUSAL) is False:
            self.settings.unsupported("attention that is not causal", "full causal attention")
        window = None if self.settings.peek(hp.USES_WINDOW) is False else self.settings.peek(hp.WINDOW)
        if window and window < self.settings.get(hp.CONTEXT):
            self.settings.unsupported(f"a sliding window (of {window} tokens)", "full causal attention")

    def _check_multiple(self, whole: Setting[int], part: Setting[int]) -> None:
        large, small = self.settings.peek(whole), self.settings.peek(part)
        if large and small and large % small:
            key = self.settings.key
            self.settings.damaged(f"{key(whole)} ({large}) is not a multiple of {key(part)} ({small})")
