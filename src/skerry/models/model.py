"""From a checkpoint to a model, and from a model back to what its GGUF file needs."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from skerry.checkpoints.checkpoint import Checkpoint
from skerry.models.architecture import Architecture
from skerry.models.builder import Builder
from skerry.models.registry import ARCHITECTURES
from skerry.models.rope import DIVISORS_TENSOR
from skerry.models.settings import TABLE, TEXT, Setting, Settings
from skerry.models.tensors import Tensors
from skerry.weights import Weight

if TYPE_CHECKING:
    import gguf

_MODEL_TYPE = Setting("model_type", None, TEXT)
_QUANTIZATION = Setting("quantization_config", None, TABLE)
_GGUF_ARCHITECTURE = "general.architecture"


class Model:
    """A tree of layers over a checkpoint's tensors, all checked. No weight has been read yet."""

    def __init__(self, checkpoint: Checkpoint, architecture: Architecture, settings: Settings) -> None:
        self.checkpoint = checkpoint
        self.architecture = architecture.model_type
        self._gguf_name = architecture.gguf_name
        self._builder = Builder(settings, Tensors(checkpoint), architecture.gguf_interleaves)
        self.decoder = architecture.build(self._builder)
        self._builder.tensors.check_all_used()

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
        for setting, value in {**self._builder.settings.used, **self._builder.rope.gguf_settings}.items():
            if setting.gguf_key:
                metadata[f"{self._gguf_name}.{setting.gguf_key}"] = GGUFValue(value, types[type(value)])
        return metadata

    def gguf_weight(self, weight: Weight) -> Weight:
        """The weight as a GGUF file holds it, where llama.cpp's converter rearranges it."""
        rearrange = self._builder.gguf_forms.get(weight)
        return rearrange(weight) if rearrange else weight

    def gguf_extra_tensors(self) -> dict[str, np.ndarray]:
        """The float32 tensors that a GGUF file holds besides the decoder's weights."""
        divisors = self._builder.rope.gguf_divisors
        return {} if divisors is None else {DIVISORS_TENSOR: divisors}


def build_model(checkpoint: Checkpoint) -> Model:
    if checkpoint.kind == "gguf":
        return Model(checkpoint, *_read_gguf(checkpoint.metadata, str(checkpoint.path)))
    return Model(checkpoint, *_read_config(checkpoint.metadata, str(checkpoint.path / "config.json")))


def check_config(config: Mapping[str, Any]) -> None:
    """Refuse what `build_model` would refuse, as far as config.json alone can tell."""
    architecture, settings = _read_config(config, "config.json")
    architecture.build(Builder(settings, Tensors(None), architecture.gguf_interleaves))


def _read_config(config: Mapping[str, Any], origin: str) -> tuple[Architecture, Settings]:
    stated = Settings(config, origin)
    architecture = _choose(stated, stated.get(_MODEL_TYPE), {known.model_type: known for known in ARCHITECTURES})
    if quantization := stated.peek(_QUANTIZATION):
        method = quantization.get("quant_method", "in quantization_config")
        stated.unsupported(f"the quantization method {method}", "the unquantized model, or a GGUF file of it")
    defaults = {key: value for setting, value in architecture.config_defaults.items() if (key := setting.config_key)}
    return architecture, Settings({**defaults, **config}, origin)


def _read_gguf(metadata: Mapping[str, Any], origin: str) -> tuple[Architecture, Settings]:
    name = metadata.get(_GGUF_ARCHITECTURE)
    settings = Settings(metadata, origin, str(name))
    if not isinstance(name, str):
        settings.damaged(f"{_GGUF_ARCHITECTURE} is not set")
    return _choose(settings, name, {known.gguf_name: known for known in ARCHITECTURES}), settings


def _choose(settings: Settings, name: str, known: Mapping[str, Architecture]) -> Architecture:
    if name not in known:
        settings.unsupported(f"the architecture {name}", ", ".join(sorted(known)))
    return known[name]
