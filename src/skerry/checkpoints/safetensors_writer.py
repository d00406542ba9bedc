"""Writing safetensors shards and their index, a piece at a time. The `safetensors` package wants a shard in memory."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from skerry.checkpoints.folder import INDEX, SINGLE
from skerry.checkpoints.safetensors_header import DTYPES, NOTES
from skerry.errors import SkerryError

_USUAL_SHARD = 5 * 10**9
_ENTRY_BYTES = 128  # more than an entry of the header takes, besides its name and shape


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].block_bytes


@dataclass(frozen=True)
class Bundle:
    """Tensors that are made together, and share a shard."""

    tensors: Sequence[TensorInfo]
    produce: Callable[[], Iterator[Sequence[np.ndarray]]]  # each item has the next bytes of every tensor


class Shards:
    """The files that hold these bundles, laid out before any is made."""

    def __init__(self, bundles: Sequence[Bundle], notes: Mapping[str, str], split_size: int | None) -> None:
        self._notes = {"format": "pt", **notes}
        groups = _grouped(bundles, (split_size or _USUAL_SHARD) - len(_header([], self._notes)[0]))
        names = [f"model-{number + 1:05}-of-{len(groups):05}.safetensors" for number in range(len(groups))]
        self._files = dict(zip(names if len(groups) > 1 else [SINGLE], groups, strict=True))
        sizes = [len(_header(group, self._notes)[0]) + _data_size(group) for group in groups]
        if split_size is not None and max(sizes) > split_size:
            name = groups[sizes.index(max(sizes))][0].tensors[0].name
            raise SkerryError(
                f"A file that holds {name} takes {max(sizes):,} bytes. Use at least that as --split-size."
            )
        places = {info.name: name for name, group in self._files.items() for each in group for info in each.tensors}
        index = {"metadata": {"total_size": _data_size(bundles)}, "weight_map": places}
        self._index = json_file(index) if len(groups) > 1 else b""
        self.size = sum(sizes) + len(self._index)

    def write(self, folder: Path) -> None:
        for name, bundles in self._files.items():
            _write_shard(folder / name, bundles, self._notes)
        if self._index:
            (folder / INDEX).write_bytes(self._index)


def arrays_file(arrays: Mapping[str, np.ndarray]) -> list[bytes]:
    """The pieces of one file, for float32 and int32 arrays that are already in memory."""
    infos = [TensorInfo(name, f"{each.dtype.kind.upper()}32", each.shape) for name, each in arrays.items()]
    return [_header([Bundle(infos, lambda: iter(()))], {})[0], *(each.tobytes() for each in arrays.values())]


def json_file(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def _data_size(bundles: Sequence[Bundle]) -> int:
    return sum(info.nbytes for bundle in bundles for info in bundle.tensors)


def _grouped(bundles: Sequence[Bundle], room: int) -> list[list[Bundle]]:
    groups: list[list[Bundle]] = []
    used = 0
    for bundle in bundles:
        size = sum(info.nbytes + len(json.dumps((info.name, info.shape))) + _ENTRY_BYTES for info in bundle.tensors)
        if not groups or used + size > room:
            groups.append([])
            used = 0
        groups[-1].append(bundle)
        used += size
    return groups


def _header(bundles: Sequence[Bundle], notes: Mapping[str, str]) -> tuple[bytes, dict[str, int]]:
    """With each tensor's offset in the file. The widest types go first, since readers want every tensor aligned."""
    entries: dict[str, object] = {NOTES: notes}
    offsets, end = {}, 0
    for info in sorted((info for b in bundles for info in b.tensors), key=lambda info: -DTYPES[info.dtype].block_bytes):
        entries[info.name] = {"dtype": info.dtype, "shape": info.shape, "data_offsets": (end, end + info.nbytes)}
        offsets[info.name], end = end, end + info.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, {name: 8 + len(text) + offset for name, offset in offsets.items()}


def _write_shard(path: Path, bundles: Sequence[Bundle], notes: Mapping[str, str]) -> None:
    header, offsets = _header(bundles, notes)
    with path.open("wb") as file:
        file.write(header)
        for bundle in bundles:
            written = dict.fromkeys(bundle.tensors, 0)
            for pieces in bundle.produce():
                for info, piece in zip(bundle.tensors, pieces, strict=True):
                    file.seek(offsets[info.name] + written[info])
                    written[info] += file.write(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
            for info, count in written.items():
                if count != info.nbytes:
                    raise ValueError(f"{info.name}: {count} bytes do not make a {info.dtype} {list(info.shape)}")
