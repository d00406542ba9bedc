"""Grouped-query attention and its rotation."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Literal

import numpy as np

from skerry.cache.layout import KeysAndValues
from skerry.errors import check_literal
from skerry.layers.attention import Attention
from skerry.models import hyperparameters as hp
from skerry.models import names
from skerry.models.builder.base import BaseBuilder
from skerry.models.names import Name
from skerry.models.rope import LLAMA_CPP_YARN, Rope, read_rope, rotated_channels
from skerry.ops import Heads, Linear, Rotation
from skerry.weights import Part, Weight, picked

_LONGEST_CONTEXT = 1 << 24  # beyond it, neighbouring positions are the same float32


def interleaved_pairs(unrotated: int, rotated: int, weight: Weight) -> Weight:
    """llama.cpp pairs neighbouring channels. The rows are runs of `unrotated` and then `rotated` channels."""
    run = np.concatenate((np.arange(unrotated), unrotated + np.arange(rotated).reshape(2, -1).T.ravel()))
    (part,) = weight.parts
    return replace(weight, parts=(picked(part, np.arange(weight.shape[0]).reshape(-1, len(run))[:, run].ravel()),))


class AttentionBuilder(BaseBuilder):
    rope: Rope | None = None  # a model has one at most; `rotation` reads it

    @property
    def context(self) -> int:
        """People turn YaRN on without raising max_position_embeddings, as Qwen's model cards tell them to."""
        return min(max(self.settings.get(hp.CONTEXT), self.rope.reach if self.rope else 0), _LONGEST_CONTEXT)

    @cached_property
    def head_size(self) -> int:
        if self.settings.peek(hp.HEAD_SIZE) is None:
            self.check_multiple(hp.WIDTH, hp.QUERY_HEADS)
        size = self.settings.get(hp.HEAD_SIZE, self.width // self.settings.get(hp.QUERY_HEADS))
        if (value_size := self.settings.get(hp.VALUE_SIZE, size)) != size:
            self.settings.unsupported(f"a value size of {value_size} with a key size of {size}", "equal sizes")
        return size

    def rotation(self, channels: int | None = None, interleaved: bool | None = None) -> Rotation:
        """By default over the share of a head that the checkpoint states, paired as this kind of file pairs it."""
        if self.rope is None:
            channels = channels or rotated_channels(self.settings, self.head_size, self.architecture.partial_rotation)
            self.rope = read_rope(self.settings, self.tensors, channels, self.architecture.gguf_divides_frequencies)
            for setting, constant in LLAMA_CPP_YARN.items():
                self.llama_cpp_ignores(setting, self.rope.gguf_settings.get(setting, constant), assumes=constant)
        if interleaved is None:
            interleaved = self.architecture.gguf_interleaves and self.settings.is_gguf
        return Rotation(tuple(self.rope.frequencies.tolist()), interleaved, self.rope.magnitude)

    def attention(
        self,
        layer: int,
        score_scale: float | None = None,
        *,
        biased: bool | None = None,
        output_biased: bool | None = None,
        norms: Literal["head", "width"] | None = None,
        gated: bool = False,
        slides: Callable[[int], bool] | None = None,
        sinks: bool = False,
    ) -> Attention:
        """`biased` (of queries, keys and values) and `output_biased` default to attention_bias.

        `norms` are those of queries and keys, over each head or over all at once. With `gated`, each head's query rows
        are followed by those of its output's gate. `slides` says which layers have a window if the checkpoint states
        one and lists no layers; without it a window is refused.
        """
        check_literal("The attention's `norms`", norms, (None, "head", "width"))
        queries, size, rotation = self.settings.get(hp.QUERY_HEADS), self.head_size, self.rotation()
        cached = self.settings.get(hp.CACHED_HEADS, queries)
        self.check_multiple(hp.QUERY_HEADS, hp.CACHED_HEADS)
        stated = self.settings.peek(hp.ATTENTION_BIAS)
        biased, output_biased = (stated if given is None else given for given in (biased, output_biased))
        rows = (queries * size * (2 if gated else 1), cached * size, cached * size)
        query, key, value = self.query_key_value(layer, rows, biased)
        output = self.linear(names.ATTENTION_OUTPUT, layer, (self.width, queries * size), output_biased)
        if self.architecture.gguf_interleaves and not self.settings.is_gguf:
            for weight in filter(None, (query.weight, query.bias, key.weight, key.bias)):
                self.gguf_forms[weight] = partial(interleaved_pairs, 0, size)
        heads = Heads(
            queries,
            KeysAndValues(layer, cached, size),
            rotation,
            score_scale or size**-0.5,
            query_norm=self.norm(names.QUERY_NORM, layer, size) if norms == "head" else None,
            key_norm=self.norm(names.KEY_NORM, layer, size) if norms == "head" else None,
            window=self.window(layer, slides),
            sinks=self.tensors.weight(names.SINKS, layer, (queries,), "") if sinks else None,
        )
        query_norm = self.norm(names.QUERY_NORM, layer, queries * size) if norms == "width" else None
        key_norm = self.norm(names.KEY_NORM, layer, cached * size) if norms == "width" else None
        return Attention(query, key, value, output, heads, query_norm, key_norm, gated)

    def query_key_value(self, layer: int, rows: tuple[int, ...], biased: bool | None = False) -> tuple[Linear, ...]:
        """The three projections, with that many rows each. A GGUF file may stack them in one tensor."""
        tensors = self.tensors

        def weight(index: int, name: Name, suffix: str, *columns: int) -> Weight:
            def parts() -> tuple[Part, ...]:
                (stacked,) = tensors.parts(names.QUERY_KEY_VALUE, layer, (sum(rows), *columns), suffix)
                return (picked(stacked, sum(rows[:index]) + np.arange(rows[index])),)

            if is_stacked(suffix):
                return tensors.made(name, layer, (rows[index], *columns), parts, suffix)
            return tensors.weight(name, layer, (rows[index], *columns), suffix)

        def is_stacked(suffix: str) -> bool:
            return self.settings.is_gguf and tensors.has(names.QUERY_KEY_VALUE, layer, suffix)

        def linear(index: int, name: Name) -> Linear:
            has_bias = (is_stacked("bias") or tensors.has(name, layer, "bias")) if biased is None else biased
            return Linear(weight(index, name, "weight", self.width), weight(index, name, "bias") if has_bias else None)

        return tuple(linear(index, name) for index, name in enumerate((names.QUERY, names.KEY, names.VALUE)))

    def window(self, layer: int, slides: Callable[[int], bool] | None = None) -> int | None:
        """How far back a layer sees, given `slides` as for `attention`. Attention that is not causal is refused."""
        settings = self.settings
        if settings.peek(hp.CAUSAL) is False:
            settings.unsupported("attention that is not causal", "causal attention")
        if not self._uses_window(slides is not None) or not (window := settings.peek(hp.WINDOW)):
            return None
        if slides is None:
            if window < self.context:
                settings.unsupported(f"a sliding window (of {window} tokens) in this architecture", "full attention")
            return None
        if hp.SLIDING_LAYERS not in settings.used:
            settings.record(hp.WINDOW, window)
            settings.record(hp.SLIDING_LAYERS, self._sliding_layers(slides))
        if not settings.used[hp.SLIDING_LAYERS][layer]:
            return None
        if window < self.context and not self.architecture.gguf_has_windows:
            self.llama_cpp_ignores(hp.WINDOW, window)
        return window

    def _uses_window(self, may_slide: bool) -> bool:
        """use_sliding_window is Qwen's switch. In the other architectures that slide, transformers ignores it."""
        if hp.USES_WINDOW in self.architecture.config_defaults:
            return self.settings.is_gguf or bool(self.settings.peek(hp.USES_WINDOW))
        return may_slide or self.settings.peek(hp.USES_WINDOW) is not False

    def _sliding_layers(self, slides: Callable[[int], bool]) -> tuple[bool, ...]:
        if kinds := self.layer_types(("full_attention", "sliding_attention")):
            return tuple(kind == "sliding_attention" for kind in kinds)
        return self.settings.each_layer(hp.SLIDING_LAYERS, self.layers) or tuple(map(slides, range(self.layers)))
