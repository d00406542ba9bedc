"""Finding a model's weights among a checkpoint's tensors, with every shape checked and every tensor accounted for."""

from dataclasses import replace
from typing import NoReturn

from skerry.checkpoints.checkpoint import Checkpoint, StoredTensor
from skerry.errors import SkerryError
from skerry.formats import row_bytes
from skerry.models.names import Half, Name
from skerry.weights import Weight

# Buffers that older versions of transformers saved, and that every version computes from the config.
_HARMLESS = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")


class Tensors:
    """Without a checkpoint, weights come back with no parts: that checks a config before its weights download."""

    def __init__(self, checkpoint: Checkpoint | None) -> None:
        self._checkpoint = checkpoint
        self._stored = checkpoint.tensors if checkpoint else {}
        self._is_gguf = checkpoint is not None and checkpoint.kind == "gguf"
        self._used: set[str] = set()

    def shape(self, tensor: str) -> tuple[int, ...] | None:
        return self._stored[tensor].shape if tensor in self._stored else None

    def has(self, name: Name, layer: int | None = None, suffix: str = "weight") -> bool:
        return self._spelling(name, layer, suffix) is not None

    def weight(self, name: Name, layer: int | None, shape: tuple[int, ...], suffix: str = "weight") -> Weight:
        parts = self._parts(self._spelling(name, layer, suffix) or self._spellings(name, layer, suffix)[0], shape)
        return Weight(*_full_names(name, layer, suffix), name.role, layer, shape, parts)

    def take(self, tensor: str, shape: tuple[int, ...]) -> StoredTensor:
        if tensor not in self._stored:
            self._refuse(f"the model needs the tensor {tensor}, which is missing")
        stored = self._stored[tensor]
        if stored.shape != shape:
            self._refuse(f"{tensor} has the shape {list(stored.shape)}, but the model's config needs {list(shape)}")
        self._used.add(tensor)
        return stored

    def check_all_used(self) -> None:
        if unused := [name for name in self._stored if name not in self._used and not name.endswith(_HARMLESS)]:
            more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
            self._refuse(f"the model that its config describes does not use {', '.join(unused[:3])}{more}")

    def _spellings(self, name: Name, layer: int | None, suffix: str) -> list[str | Half]:
        huggingface, gguf = _full_names(name, layer, suffix)
        if self._is_gguf:
            return [gguf]
        if suffix != "weight":
            return [huggingface]
        prefix = _prefixes(layer)[0]
        others = [Half(prefix + way.tensor, way.index) if isinstance(way, Half) else prefix + way for way in name.also]
        # No file has a tensor under the name that Skerry gives to stacked experts.
        return others if name.role == "expert" else [huggingface, *others]

    def _spelling(self, name: Name, layer: int | None, suffix: str) -> str | Half | None:
        for spelling in self._spellings(name, layer, suffix):
            if (spelling.tensor if isinstance(spelling, Half) else spelling.format(expert=0)) in self._stored:
                return spelling
        return None

    def _parts(self, spelling: str | Half, shape: tuple[int, ...]) -> tuple[StoredTensor, ...]:
        if self._checkpoint is None:
            return ()
        if isinstance(spelling, Half):
            experts, rows, columns = shape
            fused = self.take(spelling.tensor, (experts, 2 * rows, columns))
            size = rows * row_bytes(fused.format, columns)
            offsets = range(fused.offset + spelling.index * size, fused.offset + fused.nbytes, 2 * size)
            return tuple(replace(fused, shape=(rows, columns), offset=at) for at in offsets)
        if "{expert}" not in spelling:
            return (self.take(spelling, shape),)
        parts = tuple(self.take(spelling.format(expert=expert), shape[1:]) for expert in range(shape[0]))
        for part in parts:
            if part.format != parts[0].format:
                self._refuse(f"{part.name} is {part.format.name}, but {parts[0].name} is {parts[0].format.name}")
        return parts

    def _refuse(self, fault: str) -> NoReturn:
        assert self._checkpoint
        raise SkerryError(
            f"{self._checkpoint.path}: {fault}. The checkpoint is damaged or is a variant that Skerry does not run; "
            "download or convert it again."
        )


def _prefixes(layer: int | None) -> tuple[str, str]:
    return ("", "") if layer is None else (f"model.layers.{layer}.", f"blk.{layer}.")


def _full_names(name: Name, layer: int | None, suffix: str) -> tuple[str, str]:
    huggingface, gguf = _prefixes(layer)
    return f"{huggingface}{name.huggingface}.{suffix}", f"{gguf}{name.gguf}.{suffix}"
