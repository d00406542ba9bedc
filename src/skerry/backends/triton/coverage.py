"""What the kernels can compute. Whatever is not named here goes to the torch backend, so nothing new is ignored."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from types import MappingProxyType

from skerry.cache.layout import IndexKeys, KeysAndValues
from skerry.cache.state import RecurrentState
from skerry.formats import BlockFormat, Field, FloatFormat, GroupedFormat, InputRounding, Plane
from skerry.ops import (
    Activation,
    Convolution,
    DeltaRule,
    ExpertGroups,
    Feedforward,
    Heads,
    Linear,
    Norm,
    Rotation,
    Routes,
    Routing,
)
from skerry.ops.attention import LatentHeads
from skerry.weights import Weight

UNIT = 32  # the columns that one thread decodes

# The fields that the kernels honour. Any other must have its default.
_HONOURED = MappingProxyType(
    {
        Norm: "weight epsilon group",
        Linear: "weight bias scale",
        Activation: "sharpness limit up_offset",
        Feedforward: "gate up down activation",
        ExpertGroups: "count kept best",
        Routing: "experts active scores normalize scale bias groups",
        Routes: "routing experts weights",
        Rotation: "frequencies interleaved magnitude",
        IndexKeys: "layer size",
        KeysAndValues: "layer heads head_size latent index format biased_keys",
        Heads: "queries cache rotation score_scale query_norm key_norm window sinks",
        LatentHeads: "heads norm keys values",
        RecurrentState: "shape",
        Convolution: "weight state dilation",
        DeltaRule: "state key_heads rate decay_bias tiled",
        Plane: "width positions",
        Field: "planes zero twos_complement",
        FloatFormat: "name block_bytes dtype largest",
        BlockFormat: "name block_bytes codes d_offset dmin_offset min_sign scales mins codebook d_is_exponent",
        InputRounding: "symmetric static",
        GroupedFormat: "element columns group scale zero_points column_groups input_rounding",
    }
)


def covered(node: object, is_packed: Callable[[Weight], bool] = lambda weight: False) -> bool:
    """Whether the kernels honour all of a record or a format, and can read each of its matrices."""
    if isinstance(node, tuple):
        return all(covered(item, is_packed) for item in node)
    if isinstance(node, Weight) or not is_dataclass(node):
        return True
    if type(node) not in _HONOURED:
        return False
    honoured = _HONOURED[type(node)].split()
    for field in fields(node):
        value = getattr(node, field.name)
        if not (covered(value, is_packed) if field.name in honoured else value == field.default):
            return False
    return _in_range(node) and all(map(is_packed, matrices_of(node)))


def matrices_of(record: object) -> tuple[Weight, ...]:
    """The record's own weights that kernels read packed."""
    if isinstance(record, LatentHeads):
        return record.keys, record.values
    return (record.weight,) if isinstance(record, Linear) else ()


def _in_range(node: object) -> bool:
    match node:
        case Routing():
            return node.scores in ("softmax", "sigmoid")
        case ExpertGroups():
            return node.best in (1, 2)
        case KeysAndValues():
            return node.value_size <= (512 if node.latent else 256)  # a tile of keys must fit in shared memory
        case Heads():
            return all(_spans(norm, node.cache.head_size) for norm in (node.query_norm, node.key_norm) if norm)
        case LatentHeads():
            return _spans(node.norm, node.heads.cache.value_size)
        case FloatFormat():
            return node.dtype in ("float32", "float16", "bfloat16")
        case BlockFormat():
            whole_units = node.block % UNIT == 0 and node.sub_block in (16, UNIT)
            return whole_units and len(node.codebook or ()) in (0, 16) and not (node.d_is_exponent and node.dmin_offset)
        case GroupedFormat():
            whole_units = node.group % UNIT == 0 or node.groups == 1
            return whole_units and node.element in ("int2", "int3", "int4", "int8", "e4m3")
    return True


def _spans(norm: Norm, size: int) -> bool:
    return norm.weight.size == size and norm.group in (None, size)
