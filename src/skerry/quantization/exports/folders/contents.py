"""A quantized model's tensors as a folder names and shapes them: the source's own, with the weights put back."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from skerry.formats import F32, FloatFormat, GroupedFormat, dequantize, row_bytes
from skerry.layers.decoder import find
from skerry.layouts.ngram_shards import take_scaled_tables
from skerry.models import Model
from skerry.ops import Linear
from skerry.quantization.exports.folders.units import expert_module
from skerry.quantization.rounding.plain import encoded_part
from skerry.weights import Part, Weight, computed, picked_rows, row_count
from skerry.weights.parts import Derived, picked_from_both, rows_within


def folder_tensors(
    model: Model, weights: Mapping[Weight, Weight], floats: FloatFormat, halves: bool
) -> dict[str, Part]:
    """Each is floats, other plain numbers, or a quantized module's `X.weight` in a `GroupedFormat`.

    `floats` is the type for what the source had quantized and the folder does not. `halves` is for interleaved experts,
    as `keeps_halves` explains.
    """
    readers: dict[str, list[Weight]] = defaultdict(list)
    for weight in model.decoder.weights:
        for name in model.origin(weight).tensors:
            readers[name].append(weight)
    without_tables, tables = take_scaled_tables(model.checkpoint)
    tensors = dict(_separate_experts(model, weights, floats))
    if halves:
        tensors |= _as_halves(tensors)
    separate = {name for weight in _separated(model, weights) for name in model.origin(weight).tensors}
    for name, stored in model.stored_tensors.items():
        if name in separate or name in tables:
            continue
        if users := readers.get(name):
            tensors[name] = _finished(_restored(model, stored, users, weights), users[0] in weights, stored, floats)
        else:  # such as a vision tower, or the layers that predict further tokens
            tensors[name] = stored if isinstance(stored.format, FloatFormat) else encoded_part(stored, floats)
    return tensors | {name: raw for name, raw in model.checkpoint.tensors.items() if name not in without_tables.tensors}


def is_quantized(weight: Weight | None) -> bool:
    return weight is not None and isinstance(weight.format, GroupedFormat)


def _finished(part: Part, is_given: bool, stored: Part, floats: FloatFormat) -> Part:
    """Quantized if it was given so. Otherwise checked, and in the source's type."""
    if is_given and isinstance(part.format, GroupedFormat):
        return part
    return encoded_part(part, stored.format if isinstance(stored.format, FloatFormat) else floats)


def _separated(model: Model, weights: Mapping[Weight, Weight]) -> Iterator[Weight]:
    """The experts' weights and biases that become a tensor for each expert, as only those can be quantized."""
    for linear in find(model.decoder, Linear):
        weight = linear.weight
        if weight.role == "expert":
            first, *others = model.origin(weight).tensors
            was_quantized = not isinstance(model.stored_tensors[first].format, FloatFormat)
            if is_quantized(weights.get(weight)) or was_quantized or (others and model.interleaves_experts):
                yield from filter(None, (weight, linear.bias))


def _separate_experts(
    model: Model, weights: Mapping[Weight, Weight], floats: FloatFormat
) -> Iterator[tuple[str, Part]]:
    for weight in _separated(model, weights):
        stored = model.stored_tensors[model.origin(weight).tensors[0]]
        for expert, part in enumerate(_cut(weights.get(weight, weight), weight.shape[0])):
            name = f"{expert_module(model, weight, expert)}.{weight.name.rpartition('.')[2]}"
            yield name, _finished(_shaped(part, weight.shape[1:]), weight in weights, stored, floats)


def _as_halves(experts: Mapping[str, Part]) -> Iterator[tuple[str, Part]]:
    for name, gate in experts.items():
        if (other := name.replace(".gate_proj.", ".up_proj.")) != name:
            alternating = np.arange(2 * gate.shape[0]).reshape(2, -1).T.reshape(2, -1)
            for half, picks in zip((name, other), alternating, strict=True):
                both = picked_from_both(gate, experts[other], picks)
                yield half, both if both.format == gate.format else encoded_part(both, gate.format)


def _shaped(part: Part, shape: tuple[int, ...]) -> Part:
    return part if part.shape == shape else Derived(part.name, part.path, part.format, shape, part.rows)


def _restored(model: Model, stored: Part, users: Sequence[Weight], weights: Mapping[Weight, Weight]) -> Part:
    """The stored tensor with the new values of the weights that are read from it."""
    if all(weight not in weights for weight in users) or users[0].stays_in_file:
        return stored
    if model.is_stored_less_one(users[0]):
        return computed(weights[users[0]].parts[0], stored.shape, lambda values: values - 1)
    placed = [
        (rows, new)
        for weight in users
        for old, new in _part_pairs(weight, weights.get(weight, weight))
        if (rows := rows_within(stored, old)) is not None
    ]
    if sum(len(rows) for rows, _ in placed) < row_count(stored):
        return stored  # it is converted as it is read, like latent attention's expansion, and nothing changes those
    if len(placed) == 1 and np.array_equal(placed[0][0], np.arange(row_count(stored))):
        return _shaped(placed[0][1], stored.shape)
    return _assembled(stored, placed)


def _part_pairs(old: Weight, new: Weight) -> Iterator[tuple[Part, Part]]:
    count = max(len(old.parts), len(new.parts))
    return zip(_cut(old, count), _cut(new, count), strict=True)


def _cut(weight: Weight, count: int) -> Sequence[Part]:
    """A weight is one part, or a part for each expert."""
    if len(weight.parts) == count:
        return weight.parts
    (whole,) = weight.parts
    return [picked_rows(whole, rows) for rows in np.arange(row_count(whole)).reshape(count, -1)]


def _assembled(stored: Part, placed: Sequence[tuple[np.ndarray, Part]]) -> Part:
    """Rows of several parts, each at its place."""
    first_format = placed[0][1].format
    format = first_format if isinstance(first_format, GroupedFormat) else F32
    owners, within = np.empty((2, row_count(stored)), np.int32)
    for owner, (rows, _) in enumerate(placed):
        owners[rows], within[rows] = owner, np.arange(len(rows))

    def read(first: int, stop: int) -> np.ndarray:
        rows = np.empty((stop - first, row_bytes(format, stored.shape[-1])), np.uint8)
        for owner in np.unique(owners[first:stop]):
            wanted, part = owners[first:stop] == owner, placed[owner][1]
            found = picked_rows(part, within[first:stop][wanted]).rows(0, int(wanted.sum()))
            rows[wanted] = dequantize(part.format, found).view(np.uint8) if format is F32 else found
        return rows

    return Derived(stored.name, stored.path, format, stored.shape, read)
