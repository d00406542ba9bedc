"""Unquantized tensors that transformers would join as it loads, joined beforehand.

In a compressed-tensors folder it takes whatever it joins for packed integers, and fails on floats. vLLM reads these
joined forms too. It does not read the joined forms of Kimi's convolutions or of experts named w1, w2 and w3.
"""

import itertools
import re
from collections.abc import Mapping, Sequence

from skerry.formats import FloatFormat, row_bytes
from skerry.layers.decoder import find
from skerry.layers.feedforward import RoutedExperts
from skerry.models import Model
from skerry.quantization.exports.folders.units import expert_module
from skerry.weights import Part, Weight, row_count
from skerry.weights.parts import concatenated

_JOINED_AS_IT_LOADS = re.compile(r"(\.experts\.\d+\.\w+|\.[qkv]_conv1d|\.shard_\d+)\.weight$")


def with_floats_stacked(model: Model, tensors: Mapping[str, Part], split_size: int | None) -> dict[str, Part]:
    tensors = dict(tensors)

    def join(name: str, members: Sequence[str], shape: tuple[int, ...]) -> bool:
        formats = {tensors[member].format if member in tensors else None for member in members}
        format = formats.pop()
        if formats or not isinstance(format, FloatFormat) or format.block_bytes < 2:
            return False
        size = sum(row_count(tensors[member]) for member in members) * row_bytes(format, shape[-1])
        if split_size is not None and size > 0.99 * split_size:
            return False
        tensors[name] = concatenated([tensors.pop(member) for member in members], shape)
        return True

    def each_expert(weight: Weight) -> list[str]:
        return [f"{expert_module(model, weight, expert)}.weight" for expert in range(weight.shape[0])]

    for layer in () if model.experts_stay_fused else find(model.decoder, RoutedExperts):
        gate, up, down = (linear.weight for linear in (layer.experts.gate, layer.experts.up, layer.experts.down))
        parent, _, leaf = expert_module(model, gate, 0).rpartition(".0.")
        both = list(itertools.chain.from_iterable(zip(each_expert(gate), each_expert(up), strict=True)))
        experts, rows, columns = gate.shape
        if leaf == "gate_proj" and join(f"{parent}.gate_up_proj", both, (experts, 2 * rows, columns)):
            join(f"{parent}.down_proj", each_expert(down), down.shape)
    for table in model.decoder.weights:
        shards = model.origin(table).tensors
        if table.stays_in_file and ".shard_" in shards[0]:
            join(f"{shards[0].rpartition('.shard_')[0]}.weight", shards, table.shape)
    return tensors


def left_unstacked(model: Model, tensors: Mapping[str, Part]) -> str | None:
    """A tensor on which transformers will fail."""
    skipped = model.stored_tensors.keys() - {name for w in model.decoder.weights for name in model.origin(w).tensors}
    floats = (name for name, part in tensors.items() if isinstance(part.format, FloatFormat) and name not in skipped)
    return next(filter(_JOINED_AS_IT_LOADS.search, floats), None)
