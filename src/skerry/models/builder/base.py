"""Norms and linear layers, and the sizes that every layer needs."""

import json
from collections.abc import Callable, Collection
from functools import cached_property
from types import MappingProxyType

import numpy as np

from skerry.models import hyperparameters as hp
from skerry.models.architecture import Architecture
from skerry.models.names import Name
from skerry.models.settings import Setting, Settings, V
from skerry.models.tensors import Tensors
from skerry.ops import Linear, Norm
from skerry.weights import Weight, computed

_OLDER_LAYER_TYPES = MappingProxyType(
    {"attention": "full_attention", "mamba": "linear_attention", "qwen_sparse_attention": "indexed_attention"}
)


class BaseBuilder:
    def __init__(self, architecture: Architecture, settings: Settings, tensors: Tensors) -> None:
        self.architecture = architecture
        self.settings = settings
        self.tensors = tensors
        self.gguf_forms: dict[Weight, Callable[[Weight], Weight]] = {}  # how to rearrange weights when writing GGUF
        self.gguf_columns: dict[Weight, Callable[[], np.ndarray]] = {}  # likewise, for those whose columns move
        self.stored_less_one: set[Weight] = set()  # in Hugging Face files
        self.unlike_llama_cpp: set[str] = set()

    @cached_property
    def width(self) -> int:
        return self.settings.get(hp.WIDTH)

    @cached_property
    def layers(self) -> int:
        """Without the layers that predict further tokens, which only GGUF counts among the blocks."""
        stated, predicting = self.settings.get(hp.LAYERS), self.settings.peek(hp.PREDICTION_LAYERS) or 0
        layers = stated - predicting if self.settings.is_gguf else stated
        if layers < 1:
            self.settings.damaged(f"{self.settings.key(hp.PREDICTION_LAYERS)} leaves none of the {stated} layers")
        if self.settings.peek(hp.LAYER_OVERRIDES):
            self.settings.unsupported("per_layer_config", "the same settings in every layer")
        self.tensors.skip_layers(range(layers, layers + predicting))
        self.settings.record(hp.LAYERS, layers)
        return layers

    def layer_types(self, supported: Collection[str]) -> tuple[str, ...]:
        """Each layer's, as transformers names them today. Empty if the checkpoint lists none."""
        stated = self.settings.each_layer(hp.LAYER_TYPES, self.layers) or ()
        kinds = tuple(_OLDER_LAYER_TYPES.get(kind, kind) for kind in stated)
        if unknown := set(kinds).difference(supported):
            self.settings.unsupported(f"the layer type {min(unknown)}", ", ".join(supported))
        return kinds

    def norm(
        self,
        name: Name,
        layer: int | None,
        size: int | None = None,
        group: int | None = None,
        zero_centred: bool | None = None,
    ) -> Norm:
        """By default it is as wide as the model, and zero-centred if the architecture's norms are."""
        shape = (size or self.width,)
        if self.architecture.zero_centred_norms if zero_centred is None else zero_centred:
            weight = self.tensors.derived(name, layer, shape, shape, lambda w: computed(w, shape, lambda x: 1 + x))
            self.stored_less_one.add(weight)
        else:
            weight = self.tensors.weight(name, layer, shape)
        return Norm(weight, self.settings.get(hp.NORM_EPSILON), group)

    def linear(self, name: Name, layer: int, shape: tuple[int, ...], biased: bool | None = False) -> Linear:
        """With `biased` None, as for GGUF files, which have no setting for it, a bias is used if it is there."""
        if biased is None:
            biased = self.tensors.has(name, layer, "bias")
        weight = self.tensors.weight(name, layer, shape)
        return Linear(weight, self.tensors.weight(name, layer, shape[:-1], "bias") if biased else None)

    def llama_cpp_ignores(self, setting: Setting[V], value: V, assumes: V | None = None) -> None:
        """Note a setting that llama.cpp does not follow, unless it has the value that llama.cpp `assumes`."""
        if value != assumes:
            self.unlike_llama_cpp.add(f"{setting.config_key} = {json.dumps(value)}")

    def llama_cpp_lacks(self, feature: str) -> None:
        """Note what no one setting spells, in words that can follow "this model's"."""
        self.unlike_llama_cpp.add(feature)

    def check_multiple(self, whole: Setting[int], part: Setting[int]) -> None:
        large, small = self.settings.peek(whole), self.settings.peek(part)
        if large and small and large % small:
            key = self.settings.key
            self.settings.damaged(f"{key(whole)} ({large}) is not a multiple of {key(part)} ({small})")
