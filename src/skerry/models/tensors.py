"""Finding a model's weights among a checkpoint's tensors, with every shape checked and every tensor accounted for."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from skerry.checkpoints.checkpoint import Checkpoint, RawType
from skerry.checkpoints.reading import mismatched
from skerry.formats import FloatFormat
from skerry.layouts import plain_tensors
from skerry.models.names import Half, Name
from skerry.weights import Part, Weight
from skerry.weights.parts import all_floats, row_run

_NEVER_USED = (
    r".*rotary_emb\.(inv_freq|cos_cached|sin_cached)$",  # saved by older transformers, and computed from the config
    r"(model\.)?(visual|vision_tower|vision_model|multi_modal_projector|mm_projector|mtp)\.",
)
_WRAPPER = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")  # where a multimodal model keeps its text
_LONGEST_BIAS = 1 << 22


@dataclass(frozen=True)
class Origin:
    """What a weight is read from."""

    name: Name
    tensors: tuple[str, ...]  # as the checkpoint names them, with a quantized module as one `X.weight`


class Tensors:
    """Without a checkpoint, weights come back with no parts: that checks a config before its weights download."""

    def __init__(self, checkpoint: Checkpoint | None, skipped: Iterable[str] = ()) -> None:
        self._checkpoint = checkpoint
        self._is_gguf = checkpoint is not None and checkpoint.kind == "gguf"
        self._skipped = [*_NEVER_USED, *skipped]
        self._used: list[str] = []
        self._stored: dict[str, Part] = {}
        self._wrapped: dict[str, str] = {}
        self.in_files = plain_tensors(checkpoint) if checkpoint else {}
        self.origins: dict[Weight, Origin] = {}
        for name, part in self.in_files.items():
            plain = unwrapped(name)
            self._wrapped[plain] = name
            if self._stored.setdefault(plain, part) is not part:
                self.refuse(f"{name} and {self._stored[plain].name} are the same weight")

    def shape(self, tensor: str) -> tuple[int, ...] | None:
        return self._stored[tensor].shape if tensor in self._stored else None

    def rows(self, name: Name, layer: int) -> int | None:
        """Of each matrix that a GGUF file holds under this name, for headers that leave a width out."""
        shape = self.shape(_full_names(name, layer, "weight")[1]) if self._is_gguf else None
        return shape[-2] if shape and len(shape) > 1 else None

    def has(self, name: Name, layer: int | None = None, suffix: str = "weight") -> bool:
        return self._spelling(name, layer, suffix) is not None

    def weight(self, name: Name, layer: int | None, shape: tuple[int, ...], suffix: str = "weight") -> Weight:
        return self.made(name, layer, shape, lambda: self.parts(name, layer, shape, suffix), suffix)

    def derived(
        self,
        name: Name,
        layer: int | None,
        shape: tuple[int, ...],
        stored_shape: tuple[int, ...],
        derive: Callable[[Part], Part],
        suffix: str = "weight",
    ) -> Weight:
        """A weight that GGUF stores as it is used, and that Hugging Face files store in another form."""
        return self.made(name, layer, shape, lambda: map(derive, self.parts(name, layer, stored_shape, suffix)), suffix)

    def made(
        self,
        name: Name,
        layer: int | None,
        shape: tuple[int, ...],
        make: Callable[[], Iterable[Part]],
        suffix: str = "weight",
    ) -> Weight:
        """As `derived`, from any tensors: `make` gets them with `parts`. A GGUF that has the weight does without it."""
        earlier = len(self._used)
        if self._checkpoint is None:
            parts: Iterable[Part] = ()
        elif self._is_gguf and self.has(name, layer, suffix):
            parts = self.parts(name, layer, shape, suffix)
        else:
            parts = make()
        weight = Weight(*_full_names(name, layer, suffix), name.role, layer, shape, tuple(parts))
        self.origins[weight] = Origin(name, tuple(self._wrapped[tensor] for tensor in self._used[earlier:]))
        return weight

    def parts(self, name: Name, layer: int | None, shape: tuple[int, ...], suffix: str = "weight") -> tuple[Part, ...]:
        """What is stored under a name: one part, or one for each expert."""
        spelling = self._spelling(name, layer, suffix) or self._spellings(name, layer, suffix)[0]
        if isinstance(spelling, Half):
            experts, rows, columns = shape
            fused = self.take(spelling.tensor, (experts, 2 * rows, columns))
            return tuple(row_run(fused, (2 * expert + spelling.index) * rows, shape[1:]) for expert in range(experts))
        if "{expert}" not in spelling:
            return (self.take(spelling, shape),)
        return tuple(self.take(spelling.format(expert=expert), shape[1:]) for expert in range(shape[0]))

    def take(self, tensor: str, shape: tuple[int, ...]) -> Part:
        part = self._claim(tensor, shape)
        if isinstance(part.format, RawType):
            self.refuse(f"{tensor} is {part.format.name}, but must hold floats")
        return part

    def integers(self, tensor: str, length: int) -> np.ndarray:
        """The values of a short int64 buffer. Without a checkpoint they are ones."""
        if self._checkpoint is None:
            return np.ones(length, np.int64)
        part = self._claim(tensor, (length,))
        if part.format.name != "I64":
            self.refuse(f"the tensor {tensor} is {part.format.name}, but must be I64")
        return part.rows(0, 1).view(np.int64).ravel()

    def _claim(self, tensor: str, shape: tuple[int, ...]) -> Part:
        """Files differ in whether they keep axes of size 1 before the last."""
        if tensor not in self._stored:
            self.refuse(f"the model needs the tensor {tensor}, which is missing")
        stored = self._stored[tensor]
        self._used.append(tensor)
        if stored.shape == shape:
            return stored
        if _squeezed(stored.shape) != _squeezed(shape):
            self.refuse(f"{tensor} has the shape {list(stored.shape)}, but the model's config needs {list(shape)}")
        return row_run(stored, 0, shape)

    def skip_layers(self, layers: range) -> None:
        self._skipped += [re.escape(prefix) for layer in layers for prefix in _prefixes(layer)]

    def check_all_used(self) -> None:
        skipped, used = re.compile("|".join(self._skipped)), set(self._used)
        unused = [name for name in self._stored if name not in used and not skipped.match(name)]
        if unused := [name for name in unused if not _is_zero_bias(name, self._stored[name])]:
            more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
            self.refuse(f"the model that its config describes does not use {', '.join(unused[:3])}{more}")

    def _spellings(self, name: Name, layer: int | None, suffix: str) -> list[str | Half]:
        huggingface, gguf = _full_names(name, layer, suffix)
        prefix = _prefixes(layer)[self._is_gguf]
        ways = () if suffix == "bias" else name.gguf_also if self._is_gguf else name.also
        others = [Half(prefix + way.tensor, way.index) if isinstance(way, Half) else prefix + way for way in ways]
        if self._is_gguf:
            return [gguf, *others]
        modules = [huggingface, *(_suffixed(prefix + alias, suffix) for alias in name.aliases)]
        # No published file has a tensor under the name that Skerry gives to stacked experts.
        return others if name.role == "expert" and others else [*modules, *others]

    def _spelling(self, name: Name, layer: int | None, suffix: str) -> str | Half | None:
        for spelling in self._spellings(name, layer, suffix):
            if (spelling.tensor if isinstance(spelling, Half) else spelling.format(expert=0)) in self._stored:
                return spelling
        return None

    def refuse(self, fault: str) -> NoReturn:
        assert self._checkpoint
        raise mismatched(self._checkpoint.path, fault)


def unwrapped(name: str) -> str:
    """As a text model would name a multimodal model's tensor."""
    return _WRAPPER.sub("", name) if "language_model." in name else name


def _is_zero_bias(name: str, part: Part) -> bool:
    """AutoGPTQ gave one to every quantized module, even where the model has none."""
    is_floats = isinstance(part.format, FloatFormat) and not isinstance(part.format, RawType)
    is_bias = name.endswith(".bias") and is_floats and len(part.shape) == 1 and part.shape[0] <= _LONGEST_BIAS
    return is_bias and not all_floats(part).any()


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*(size for size in shape[:-1] if size != 1), *shape[-1:])


def _suffixed(module: str, suffix: str) -> str:
    return f"{module}.{suffix}" if suffix else module


def _prefixes(layer: int | None) -> tuple[str, str]:
    return ("", "") if layer is None else (f"model.layers.{layer}.", f"blk.{layer}.")


def _full_names(name: Name, layer: int | None, suffix: str) -> tuple[str, str]:
    huggingface, gguf = _prefixes(layer)
    return _suffixed(huggingface + name.huggingface, suffix), _suffixed(gguf + name.gguf, suffix)
