"""llama.cpp's importance matrices, in the GGUF form and the older .dat one."""

import math
import mmap
import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from skerry.checkpoints.gguf_reader import open_gguf
from skerry.checkpoints.reading import mapped
from skerry.errors import SkerryError
from skerry.formats import F32
from skerry.models import Model
from skerry.weights import Weight

_SUMS, _COUNTS = ".in_sum2", ".counts"
# The .dat form has no magic number. It opens with a count of entries, and the length and letters of the first name.
_LEGACY_START = re.compile(rb"(?s)...\0[\x01-\x7f]\0\0\0[\w.]{3}")
_LAYER = re.compile(r"blk\.(\d{1,9})\.")
_GATE_OR_UP = re.compile(r"ffn_(gate|up)_exps")
_QUERY_KEY_OR_VALUE = re.compile(r"attn_[qkv](?=\.)")


class _Entry(NamedTuple):
    sums: np.ndarray  # of each input column's square, flat
    counts: np.ndarray  # one for each expert, or one for all


def importance_for(model: Model, path: Path) -> dict[Weight, np.ndarray]:
    """As `read_importance`, with columns in the model's own order. Empty if the file is no importance matrix."""
    found = dict(read_importance(path, model.decoder.weights) or {})
    for weight, means in found.items():
        if (order := model.gguf_columns(weight)) is not None:
            found[weight] = means[..., order.argsort()]
    return found


def read_importance(path: Path, weights: Iterable[Weight]) -> Mapping[Weight, np.ndarray] | None:
    """The mean square of each input column, for the weights that the file covers; None if it is no importance matrix.

    Each is float32 [columns], or [experts, columns] for a stack of matrices, with columns in GGUF's order.
    `weights` are all of the model's.
    """
    entries = _read_entries(path)
    if entries is None:
        return None
    weights = list(weights)
    found = {}
    for weight in weights:
        names = [name for name in _names(weight.gguf_name) if name in entries]
        if names and len(weight.shape) > 1:
            _check_size(path, names[0], entries[names[0]], weight)
            if (means := _means(entries[names[0]], weight)) is not None:
                found[weight] = means
    if not found:
        raise _foreign(path, f"it has data for none of this model's tensors, and names {min(entries)!r}")
    theirs, ours = _layer_count(entries), _layer_count(weight.gguf_name for weight in weights)
    if theirs != ours:
        raise _foreign(path, f"it has {theirs} layers, and this model {ours}")
    return found


def _names(name: str) -> tuple[str, ...]:
    """Matrices that some files fuse have the same input."""
    return name, _GATE_OR_UP.sub("ffn_gate_up_exps", name), _QUERY_KEY_OR_VALUE.sub("attn_qkv", name)


def _layer_count(names: Iterable[str]) -> int:
    return max((int(match[1]) + 1 for match in map(_LAYER.match, names) if match), default=0)


def _check_size(path: Path, name: str, entry: _Entry, weight: Weight) -> None:
    matrices, columns = math.prod(weight.shape[:-2]), weight.shape[-1]
    if entry.sums.size != matrices * columns or entry.counts.size not in (1, matrices):
        wanted = f"{matrices} matrices of {columns} columns" if matrices > 1 else f"{columns} columns"
        raise _foreign(path, f"its {name} has {entry.sums.size} values, and this model's has {wanted}")


def _means(entry: _Entry, weight: Weight) -> np.ndarray | None:
    sums = entry.sums.reshape(-1, weight.shape[-1]).astype(np.float64)
    counts = np.broadcast_to(entry.counts.astype(np.float64), len(sums))[:, None]
    # The .dat form has no count for each expert. One that saw no tokens has all ones, or in older files all zeros.
    seen = (counts[:, 0] >= 1) & sums.any(axis=1) & (sums != counts).any(axis=1)
    if not seen.any():
        return None
    means = np.where(seen[:, None], sums / np.maximum(counts, 1), sums[seen].sum(axis=0) / counts[seen].sum())
    return means.astype(np.float32).reshape(*weight.shape[:-2], -1)


def _read_entries(path: Path) -> dict[str, _Entry] | None:
    if not path.is_file():  # a pipe can be read only once, so it is left to be read as text
        return None
    try:
        with path.open("rb") as file:
            start = file.read(16)
    except OSError as error:
        raise SkerryError(f"Cannot read {path}: {error.strerror}.") from None
    if start.startswith(b"GGUF") and b"\0" in start:
        entries = dict(_gguf_entries(path))
    elif _LEGACY_START.match(start):
        with mapped(path) as data:
            entries = dict(_legacy_entries(path, data))
    else:
        return None
    if not entries:
        raise SkerryError(f"{path} holds no importance matrix. Give the file that llama-imatrix wrote, or a text.")
    for name, entry in entries.items():
        if not all((np.isfinite(values) & (values >= 0)).all() for values in entry):
            raise _damaged(path, f"{name!r} has a value that is negative or not finite")
    return entries


def _gguf_entries(path: Path) -> Iterator[tuple[str, _Entry]]:
    tensors = open_gguf(path).tensors
    for name in sorted({key.rpartition(".")[0] for key in tensors if key.endswith((_SUMS, _COUNTS))}):
        pair = [tensors[name + suffix] for suffix in (_SUMS, _COUNTS) if name + suffix in tensors]
        if [tensor.format for tensor in pair] != [F32, F32]:
            raise _damaged(path, f"{name!r} lacks its float32 sums or counts")
        yield name, _Entry(*(np.array(tensor.read()).view("<f4").ravel() for tensor in pair))


def _legacy_entries(path: Path, data: mmap.mmap) -> Iterator[tuple[str, _Entry]]:
    def take(size: int) -> bytes:
        if not 0 < size <= len(data) - data.tell():
            raise _damaged(path, f"it is cut short or has a wrong length at byte {data.tell():,}")
        return data.read(size)

    for _ in range(*struct.unpack("<i", take(4))):
        name = take(*struct.unpack("<i", take(4))).decode(errors="replace")
        calls, size = struct.unpack("<ii", take(8))
        # The values are the means times the number of calls, or the means themselves if that is 0.
        yield name, _Entry(np.frombuffer(take(4 * size), "<f4"), np.array([calls or 1]))


def _damaged(path: Path, cause: str) -> SkerryError:
    return SkerryError(f"The importance matrix {path} is damaged: {cause}. Download or make it again.")


def _foreign(path: Path, cause: str) -> SkerryError:
    return SkerryError(
        f"The importance matrix {path} was made for another model: {cause}. Give this model's own, or a text."
    )
