"""From a checkpoint to a model, and from a model back to what its GGUF file needs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from skerry.checkpoints.checkpoint import Checkpoint
from skerry.layouts import check_quantization
from skerry.models import hyperparameters as hp
from skerry.models.architecture import Architecture
from skerry.models.builder import Builder
from skerry.models.registry import find_architecture
from skerry.models.rope import DIVISORS_TENSOR, gguf_rope_type
from skerry.models.settings import TABLE, TEXT, Setting, Settings
from skerry.models.tensors import Origin, Tensors
from skerry.rules import Rule
from skerry.weights import Part, Weight, picked_columns

if TYPE_CHECKING:
    import gguf

_MODEL_TYPE = Setting("model_type", None, TEXT)
_TEXT_CONFIG = Setting("text_config", None, TABLE)
_GGUF_ARCHITECTURE, _GGUF_TYPE = "general.architecture", "general.type"
_NOT_MODELS = ("adapter", "imatrix", "mmproj")


class Model:
    """A tree of layers over a checkpoint's tensors, all checked. No weight has been read yet."""

    def __init__(self, checkpoint: Checkpoint, architecture: Architecture, settings: Settings) -> None:
        self.checkpoint = checkpoint
        self.architecture = architecture.model_type
        self.experts_stay_fused = architecture.experts_stay_fused
        self.interleaves_experts = architecture.interleaves_experts
        self._gguf_name = architecture.gguf_name
        self._builder = Builder(architecture, settings, Tensors(checkpoint, architecture.skipped))
        self.decoder = architecture.build(self._builder)
        self._builder.tensors.check_all_used()

    def quantization_rules(self, scheme: str) -> Sequence[Rule]:
        rules = self._builder.architecture.quantization_rules
        return rules(scheme) if rules else ()

    @property
    def unlike_llama_cpp(self) -> tuple[str, ...]:
        """What llama.cpp would ignore or refuse in this model's GGUF file. Settings are spelt as in config.json."""
        return tuple(sorted(self._builder.unlike_llama_cpp))

    def gguf_settings(self) -> dict[str, Any]:
        """The hyperparameters by their GGUF keys, without the architecture's prefix."""
        rope = self._builder.rope
        settings = (*(rope.gguf_settings.items() if rope else ()), *self._builder.settings.used.items())
        values = {setting.gguf_key: value for setting, value in settings if setting.gguf_key}
        return {str(hp.FEEDFORWARD_WIDTH.gguf_key): 0} | values  # llama.cpp wants the key even where no layer does

    def gguf_metadata(self) -> dict[str, "gguf.GGUFValue"]:
        """The architecture and its hyperparameters, with the types that llama.cpp reads."""
        from gguf import GGUFValue, GGUFValueType  # slow to import, and only writers need it

        types = {
            bool: GGUFValueType.BOOL,
            int: GGUFValueType.UINT32,
            float: GGUFValueType.FLOAT32,
            str: GGUFValueType.STRING,
        }
        metadata = {_GGUF_ARCHITECTURE: GGUFValue(self._gguf_name, GGUFValueType.STRING)}
        for key, value in self.gguf_settings().items():
            if not isinstance(value, tuple):
                metadata[f"{self._gguf_name}.{key}"] = GGUFValue(value, types[type(value)])
            elif value:
                item = GGUFValueType.UINT64 if isinstance(value[0], np.uint64) else GGUFValueType.get_type(value[0])
                metadata[f"{self._gguf_name}.{key}"] = GGUFValue(list(value), GGUFValueType.ARRAY, item)
        return metadata

    def gguf_weight(self, weight: Weight, rounded: Weight | None = None) -> Weight:
        """The weight, or its `rounded` copy, as a GGUF file holds it, where llama.cpp's converter rearranges it."""
        if (columns := self.gguf_columns(weight)) is not None:
            return _with_columns(rounded or weight, columns)
        rearrange = self._builder.gguf_forms.get(weight)
        return rearrange(rounded or weight) if rearrange else rounded or weight

    def gguf_columns(self, weight: Weight) -> np.ndarray | None:
        """For each of the weight's columns in a GGUF file, which it is here. None if they do not move.

        Blocks run along rows, so such a weight must be rounded as `values[:, columns]`.
        """
        order = self._builder.gguf_columns.get(weight)
        return order() if order else None

    def from_gguf_columns(self, weight: Weight, rounded: Weight) -> Weight:
        """What runs in place of `weight`, given a copy that was rounded with its columns in the file's order.

        If they moved it is F32, and `gguf_weight` gives the rounded bytes back. Otherwise it is `rounded`.
        """
        columns = self.gguf_columns(weight)
        return rounded if columns is None else _with_columns(rounded, np.argsort(columns))

    @property
    def stored_tensors(self) -> Mapping[str, Part]:
        """All of the checkpoint's, whether or not the decoder uses them, with a quantized module as one `X.weight`."""
        return self._builder.tensors.in_files

    def origin(self, weight: Weight) -> Origin:
        return self._builder.tensors.origins[weight]

    def is_stored_less_one(self, weight: Weight) -> bool:
        """Whether the checkpoint has this norm as w, for a weight of 1 + w."""
        return weight in self._builder.stored_less_one and self.checkpoint.kind != "gguf"

    def gguf_extra_tensors(self) -> dict[str, np.ndarray]:
        """The float32 tensors that a GGUF file holds besides the decoder's weights."""
        divisors = self._builder.rope.gguf_divisors if self._builder.rope else None
        return {} if divisors is None else {DIVISORS_TENSOR: divisors}


def _with_columns(weight: Weight, picks: np.ndarray) -> Weight:
    return replace(weight, parts=tuple(picked_columns(part, picks) for part in weight.parts))


def build_model(checkpoint: Checkpoint) -> Model:
    if checkpoint.kind == "gguf":
        return Model(checkpoint, *_read_gguf(checkpoint.metadata, str(checkpoint.path)))
    return Model(checkpoint, *_read_config(checkpoint.metadata, str(checkpoint.path / "config.json")))


def check_config(config: Mapping[str, Any]) -> None:
    """Refuse what `build_model` would refuse, as far as config.json alone can tell."""
    architecture, settings = _read_config(config, "config.json")
    architecture.build(Builder(architecture, settings, Tensors(None)))


def check_metadata(metadata: Mapping[str, Any], origin: str) -> None:
    """Refuse a GGUF file's architecture or RoPE type. Its other settings may depend on which tensors it has."""
    gguf_rope_type(_read_gguf(metadata, origin)[1])


def _read_config(config: Mapping[str, Any], origin: str) -> tuple[Architecture, Settings]:
    stated = Settings(config, origin)
    architecture = find_architecture(stated.get(_MODEL_TYPE), stated)
    check_quantization(config, origin)
    if text := stated.peek(_TEXT_CONFIG):  # the wrapper owns the head, so it says whether that is tied
        config = {**config, **text, **{key: config[key] for key in config.keys() & {"tie_word_embeddings"}}}
    return architecture, Settings(config, origin, defaults=architecture.config_defaults)


def _read_gguf(metadata: Mapping[str, Any], origin: str) -> tuple[Architecture, Settings]:
    name = metadata.get(_GGUF_ARCHITECTURE)
    settings = Settings(metadata, origin, str(name))
    if isinstance(kind := metadata.get(_GGUF_TYPE), str) and kind in _NOT_MODELS:
        settings.unsupported(f"a GGUF file of the type {kind}", "whole models")
    if not isinstance(name, str):
        settings.damaged(f"{_GGUF_ARCHITECTURE} is not set")
    architecture = find_architecture(name, settings)
    return architecture, Settings(metadata, origin, name, architecture.gguf_defaults)
