"""The config of compressed-tensors: groups of modules, each with a scheme for its weights and its inputs."""

from dataclasses import dataclass
from typing import Literal

from skerry.layouts.gptq import ELEMENTS
from skerry.layouts.options import WHOLE_ROW, Options

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp4-pack-quantized")
_FUSED = ("weight_input", "weight_output")


@dataclass(frozen=True)
class Scheme:
    targets: tuple[str, ...]
    is_float: bool
    bits: int
    block: tuple[int, int]  # the rows and columns that share a scale
    symmetric: bool
    ordered: bool  # each module has a g_idx
    inputs: Literal["float", "dynamic", "static"]  # the last two are int8
    symmetric_inputs: bool


def read_schemes(options: Options) -> list[Scheme]:
    options.table("sparsity_config").choice("format", ("dense",), "dense")
    for transform in options.table("transform_config").tables("config_groups"):
        match transform.get("apply"):
            case list(uses) if all(isinstance(use, dict) and use.get("location") in _FUSED for use in uses):
                pass
            case _:
                options.unsupported("a transform_config that rotates activations", "rotations fused into the weights")
    groups = options.tables("config_groups")
    if groups:
        options.choice("format", (*_FORMATS, "mixed-precision"))
    return list(map(_read_scheme, groups))


def _read_scheme(group: Options) -> Scheme:
    group.forbid("output_activations")
    group.choice("format", _FORMATS, _FORMATS[0])
    targets = group.get("targets")
    if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
        group.invalid("targets", "a list of strings")
    weights, inputs = group.table("weights"), group.table("input_activations")
    is_float = weights.choice("type", ("int", "float"), "int") == "float"
    bits = weights.choice("num_bits", (4, 8) if is_float else tuple(ELEMENTS))
    if is_float:
        weights.choice("symmetric", (True,), True)
        if bits == 4:
            weights.choice("group_size", (32,))
    rounding: Literal["float", "dynamic", "static"] = "float"
    if inputs and inputs.choice("type", ("float",) if is_float else ("int", "float"), "int") == "int":
        inputs.choice("num_bits", (8,))
        rounding = "dynamic" if inputs.flag("dynamic", False) else "static"
        inputs.choice("strategy", ("token",) if rounding == "dynamic" else ("tensor",))
    symmetric, ordered = weights.flag("symmetric", True), weights.get("actorder") in (True, "group", "dynamic")
    block = _block(weights)
    return Scheme(tuple(targets), is_float, bits, block, symmetric, ordered, rounding, inputs.flag("symmetric", True))


def _block(weights: Options) -> tuple[int, int]:
    match weights.choice("strategy", ("tensor", "channel", "group", "block")):
        case "tensor":
            return WHOLE_ROW, WHOLE_ROW
        case "channel":
            return 1, WHOLE_ROW
        case "group":
            return 1, weights.group_size("group_size")
    return weights.block_size("block_structure")
