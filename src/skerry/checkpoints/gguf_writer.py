"""Writing a GGUF file, a piece of a tensor at a time."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import gguf
import numpy as np

from skerry.checkpoints.atomic import atomic_file
from skerry.checkpoints.checkpoint import Checkpoint
from skerry.checkpoints.gguf_header import ALIGNMENT_KEY, StringArray, read_header
from skerry.checkpoints.gguf_reader import SPLIT_KEYS
from skerry.formats import Format, row_bytes

_LAYOUT_KEYS = (ALIGNMENT_KEY, *SPLIT_KEYS)  # these describe a file, not the model in it


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    format: Format
    shape: tuple[int, ...]  # in elements, outermost first
    produce: Callable[[], Iterator[np.ndarray]]  # the stored bytes in order, in arrays of any size and dtype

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


def _write_header(path: Path, metadata: Mapping[str, gguf.GGUFValue], tensors: Sequence[PlannedTensor]) -> None:
    with closing(gguf.GGUFWriter(path, arch="")) as writer:  # the architecture comes with the rest of the metadata
        for key, entry in metadata.items():
            value = entry.value
            if isinstance(value, np.ndarray):
                value = value.tolist()
            elif isinstance(value, StringArray):
                value = value.encoded()
            empty = entry.type == gguf.GGUFValueType.ARRAY and not value  # which the package cannot write
            if not empty and key not in _LAYOUT_KEYS:
                writer.add_key_value(key, value, entry.type, entry.sub_type)
        for tensor in tensors:
            kind = gguf.GGMLQuantizationType[tensor.format.name]
            # Any dtype but uint8 says that the shape counts elements.
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.nbytes, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()


def _pad(file: BinaryIO) -> None:
    file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))


def _write_tensor(file: BinaryIO, tensor: PlannedTensor) -> None:
    written = sum(file.write(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data) for piece in tensor.produce())
    if written != tensor.nbytes or tensor.shape[-1] % tensor.format.block:
        raise ValueError(f"{tensor.name}: {written} bytes do not make a {tensor.format.name} {list(tensor.shape)}")
    _pad(file)


def write_gguf(
    path: str | os.PathLike[str], metadata: Mapping[str, gguf.GGUFValue], tensors: Sequence[PlannedTensor], force: bool
) -> None:
    """Write the whole file or nothing. The destination and its free space are checked before any tensor is made."""
    with atomic_file(Path(path), sum(tensor.nbytes for tensor in tensors), force) as partial:
        _write_header(partial, metadata, tensors)
        with partial.open("ab") as file:
            _pad(file)
            for tensor in tensors:
                _write_tensor(file, tensor)
