"""Writing a GGUF file, or the shards of a split one, a piece of a tensor at a time."""

import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np

from skerry.checkpoints.atomic import atomic_files
from skerry.checkpoints.checkpoint import Checkpoint
from skerry.checkpoints.gguf_header import ALIGNMENT_KEY, StringArray, read_header
from skerry.checkpoints.gguf_names import split_names
from skerry.checkpoints.gguf_reader import SPLIT_KEYS
from skerry.errors import SkerryError
from skerry.formats import GGUF_TYPES, Format, row_bytes
from skerry.machine import write_behind

_LAYOUT_KEYS = (ALIGNMENT_KEY, *SPLIT_KEYS)  # these describe a file, not the model in it
_FIXED_HEADER = 24  # the magic number, the version and two counts
_MOST_SHARDS = 65535  # split.count has 16 bits
_Type = gguf.GGUFValueType


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    format: Format
    shape: tuple[int, ...]  # in elements, outermost first
    produce: Callable[[], Iterator[np.ndarray]] | None  # the stored bytes in order, in any arrays. None leaves a hole

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * row_bytes(self.format, self.shape[-1])


def typed_metadata(checkpoint: Checkpoint) -> dict[str, gguf.GGUFValue]:
    """A GGUF checkpoint's metadata with its stored types, less the keys about alignment and splitting."""
    header = read_header(checkpoint.path)
    return {
        key: gguf.GGUFValue(
            header.metadata[key], gguf.GGUFValueType(kind), None if element is None else gguf.GGUFValueType(element)
        )
        for key, (kind, element) in header.types.items()
        if key not in _LAYOUT_KEYS
    }


def _writable(metadata: Mapping[str, gguf.GGUFValue]) -> dict[str, gguf.GGUFValue]:
    entries = {}
    for key, entry in metadata.items():
        value = entry.value
        if isinstance(value, np.ndarray):
            value = value.tolist()
        elif isinstance(value, StringArray):
            value = value.encoded()
        empty = entry.type == _Type.ARRAY and not value  # which the package cannot write
        if not empty and key not in _LAYOUT_KEYS:
            entries[key] = replace(entry, value=value)
    return entries


def _value_size(value: Any, kind: gguf.GGUFValueType, item: gguf.GGUFValueType | None = None) -> int:
    if kind == _Type.STRING:
        return 8 + len(value.encode() if isinstance(value, str) else value)
    if kind != _Type.ARRAY:
        return np.dtype(gguf.GGUFReader.gguf_scalar_to_np[kind]).itemsize
    if item is None:
        item = _Type.UINT8 if isinstance(value, bytes) else _Type.get_type(value[0])
    if item in (_Type.STRING, _Type.ARRAY):
        return 12 + sum(_value_size(each, item) for each in value)
    return 12 + len(value) * _value_size(None, item)


def _metadata_size(metadata: Mapping[str, gguf.GGUFValue]) -> int:
    return sum(12 + len(key.encode()) + _value_size(e.value, e.type, e.sub_type) for key, e in metadata.items())


def padded(size: int) -> int:
    return size + -size % gguf.GGUF_DEFAULT_ALIGNMENT


def _split_metadata(number: int, count: int, tensors: int) -> dict[str, gguf.GGUFValue]:
    values = map(gguf.GGUFValue, (number, count, tensors), (_Type.UINT16, _Type.UINT16, _Type.INT32))
    return dict(zip(SPLIT_KEYS, values, strict=True))


@dataclass
class Shard:
    """A file's tensors and size."""

    header: int
    data: int = 0
    tensors: list[PlannedTensor] = field(default_factory=list)

    @property
    def size(self) -> int:
        return padded(self.header) + self.data

    def with_room_for(self, tensor: PlannedTensor) -> "Shard":
        entry = 24 + len(tensor.name.encode()) + 8 * len(tensor.shape)
        return Shard(self.header + entry, self.data + padded(tensor.nbytes), self.tensors)


def plan_shards(
    metadata: Mapping[str, gguf.GGUFValue], tensors: Sequence[PlannedTensor], split_size: int | None = None
) -> list[Shard]:
    """No file passes `split_size`. The first has the metadata. A model that fits in one file is not split."""
    first = _FIXED_HEADER + _metadata_size(_writable(metadata))
    whole = functools.reduce(Shard.with_room_for, tensors, Shard(first, tensors=list(tensors)))
    if split_size is None or whole.size <= split_size:
        return [whole]
    numbering = _metadata_size(_split_metadata(0, 0, 0))
    shards = [Shard(first + numbering)]
    for tensor in tensors:
        if shards[-1].with_room_for(tensor).size > split_size:
            shards.append(Shard(_FIXED_HEADER + numbering))
        shards[-1] = shards[-1].with_room_for(tensor)
        shards[-1].tensors.append(tensor)
    if (largest := max(shards, key=lambda shard: shard.size)).size > split_size:
        held = f"the tensor {largest.tensors[0].name}" if largest.tensors else "the metadata"
        raise SkerryError(f"A file that holds {held} takes {largest.size:,} bytes. Use at least that as --split-size.")
    if len(shards) > _MOST_SHARDS:
        raise SkerryError(f"GGUF allows {_MOST_SHARDS:,} shards, not {len(shards):,}. Use a larger --split-size.")
    return shards


def _write_header(path: Path, metadata: Mapping[str, gguf.GGUFValue], tensors: Sequence[PlannedTensor]) -> None:
    with closing(gguf.GGUFWriter(path, arch="")) as writer:
        writer.kv_data[0] = dict(metadata)  # in place of an empty architecture
        numbers: dict[str, Any] = {format.name: number for number, format in GGUF_TYPES.items()}
        for tensor in tensors:
            kind = numbers[tensor.format.name]
            # Any dtype but uint8 says that the shape counts elements.
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.nbytes, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()


def _pad(file: BinaryIO) -> None:
    file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))


def _write_tensor(file: BinaryIO, tensor: PlannedTensor) -> None:
    if tensor.produce is None:
        file.seek(file.truncate(file.tell() + padded(tensor.nbytes)))
        return
    written = 0
    for piece in tensor.produce():
        written += file.write(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
        write_behind(file, piece.nbytes)
    if written != tensor.nbytes or tensor.shape[-1] % tensor.format.block:
        raise ValueError(f"{tensor.name}: {written} bytes do not make a {tensor.format.name} {list(tensor.shape)}")
    _pad(file)


def write_gguf(
    path: str | os.PathLike[str],
    metadata: Mapping[str, gguf.GGUFValue],
    tensors: Sequence[PlannedTensor],
    force: bool,
    split_size: int | None = None,
) -> list[Path]:
    """Write every file or none. The destination and its free space are checked before any tensor is made."""
    path, metadata = Path(path), _writable(metadata)
    shards = plan_shards(metadata, tensors, split_size)
    paths = [path.with_name(name) for name in split_names(path.name, len(shards))]
    holes = sum(tensor.nbytes for tensor in tensors if tensor.produce is None)
    with atomic_files(paths, sum(shard.size for shard in shards) - holes, force) as partials:
        for number, (partial, shard) in enumerate(zip(partials, shards, strict=True)):
            numbering = _split_metadata(number, len(shards), len(tensors)) if len(shards) > 1 else {}
            _write_header(partial, numbering if number else metadata | numbering, shard.tensors)
            with partial.open("ab") as file:
                _pad(file)
                for tensor in shard.tensors:
                    _write_tensor(file, tensor)
    return paths
