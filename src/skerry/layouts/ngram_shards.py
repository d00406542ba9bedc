"""N-gram tables in FP8, whose shards share one scale. They are published beside weights of any quantization."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from skerry.checkpoints import Checkpoint, StoredTensor
from skerry.formats import GroupedFormat, grouped_rows
from skerry.layouts.fp8 import numbers
from skerry.layouts.modules import FLOATS, Modules, bits_of, finite, float_type
from skerry.weights import Part
from skerry.weights.parts import Derived

_TABLE = ".ngram_embedding."


def take_scaled_tables(checkpoint: Checkpoint) -> tuple[Checkpoint, Mapping[str, Part]]:
    """The checkpoint without such tables, and their shards with the scale applied."""
    modules = Modules(checkpoint)
    tables = defaultdict(list)
    for name in checkpoint.tensors:
        table, is_shard, _ = name.partition(f"{_TABLE}shard_")
        if is_shard and (scale_name := f"{table}{_TABLE}weight_scale") in checkpoint.tensors:
            tables[scale_name].append(name)
    shards: dict[str, Part] = {}
    for scale_name, names in tables.items():
        scale = modules.take(scale_name, FLOATS, (1,), (1, 1))
        value = np.array(finite(scale, bits_of(scale))).reshape(1, 1)
        shards |= {name: _scaled(modules.take_matrix(name, ("F8_E4M3",)), scale, value) for name in names}
    if not shards:
        return checkpoint, shards
    return replace(checkpoint, tensors={name: checkpoint.tensors[name] for name in modules.tensors}), shards


def _scaled(codes: StoredTensor, scale: StoredTensor, value: np.ndarray) -> Part:
    format = GroupedFormat("e4m3", codes.shape[1], codes.shape[1], float_type(scale))

    def with_scale(rows: np.ndarray) -> np.ndarray:
        return grouped_rows(format, numbers(codes, rows), value.repeat(len(rows), 0))

    def read(first: int, stop: int) -> np.ndarray:
        return with_scale(codes.rows(first, stop))

    return Derived(codes.name, codes.path, format, codes.shape, read, lambda picks: with_scale(codes.gather(picks)))
