"""Writing compressed-tensors, whose layout `layouts/compressed_tensors.py` describes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from skerry.checkpoints.safetensors_writer import TensorInfo
from skerry.formats import F32, FloatFormat, GroupedFormat, GroupedScheme
from skerry.layouts.modules import packed, pieces
from skerry.quantization.encoder import Encoder
from skerry.quantization.exports.folders.dialect import Dialect, Listed, commonest_scheme, fields_of


class CompressedTensors(Dialect):
    quantizes_head = True
    transformers_unpacks = True

    def packs(self, shape: tuple[int, int]) -> bool:
        return True

    def adapted(self, scheme: GroupedScheme, floats: FloatFormat) -> GroupedScheme:
        return replace(scheme, scale=floats)  # readers would round the scales to it

    def tensors(self, module: str, rows: int, format: GroupedFormat) -> list[TensorInfo]:
        tensors = [TensorInfo(f"{module}.weight_scale", format.scale.name, (rows, format.groups))]
        if format.input_rounding:
            tensors.append(TensorInfo(f"{module}.weight", "I8", (rows, format.columns)))
            if format.input_rounding.static:
                tensors.append(TensorInfo(f"{module}.input_scale", format.scale.name, (1,)))
            return tensors
        tensors.append(TensorInfo(f"{module}.weight_packed", "I32", (rows, format.scales_offset // 4)))
        tensors.append(TensorInfo(f"{module}.weight_shape", "I64", (2,)))
        if format.zero_points:
            shape = (pieces(rows * format.bits, 32), format.groups)
            tensors.append(TensorInfo(f"{module}.weight_zero_point", "I32", shape))
        return tensors

    def arrays(self, stored: np.ndarray, format: GroupedFormat, all_symmetric: bool) -> list[np.ndarray]:
        words, scales, zeros = fields_of(stored, format)
        if rounding := format.input_rounding:
            arrays = [scales, stored[:, : format.columns] ^ 128]
            if rounding.static:
                arrays.append(Encoder(F32, format.scale)(np.array([rounding.static()[:1]], "f4").view(np.uint8)))
            return arrays
        arrays = [scales, words, np.array([len(stored), format.columns], np.int64)]
        return [*arrays, packed(zeros.T, format.bits).T] if format.zero_points else arrays

    def config(self, listed: Sequence[Listed]) -> Mapping[str, Any]:
        # transformers takes the first group for plain layers, and for experts the first with a pattern for them.
        usual = commonest_scheme([each for each in listed if each.scheme and not each.are_experts] or listed)
        targets = {usual: ["Linear"]}
        for each in listed:
            if each.scheme and (each.scheme != usual or "lm_head" in each.names):  # vLLM's head is no Linear
                targets.setdefault(each.scheme, []).extend(_targets(each))
        formats = {_packing(scheme) for scheme in targets}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{number}": _group(*item) for number, item in enumerate(targets.items())},
            "ignore": [target for each in listed if not each.scheme for target in _targets(each)],
            "kv_cache_scheme": None,
        }

    def caveats(self, listed: Sequence[Listed]) -> list[str]:
        schemes = {each.scheme for each in listed if each.are_experts and each.scheme}
        if len(schemes) > 1:
            return ["transformers needs one format for the experts of all layers, so it will not load this folder."]
        if any(scheme.activations or scheme.zero_points for scheme in schemes):
            return ["transformers will not load experts that are W8A8 or have zero points. It loads W8A16 and W4A16."]
        return []


def _targets(listed: Listed) -> list[str]:
    return [rf"re:{re.escape(name)}\..*" if listed.are_experts else name for name in listed.names]


def _packing(scheme: GroupedScheme) -> str:
    return "int-quantized" if scheme.activations else "pack-quantized"


def _group(scheme: GroupedScheme, targets: list[str]) -> dict[str, Any]:
    def integers(bits: int, strategy: str, symmetric: bool = True, dynamic: bool = False) -> dict[str, Any]:
        return {"num_bits": bits, "type": "int", "symmetric": symmetric, "strategy": strategy, "dynamic": dynamic}

    weights = integers(int(scheme.element[-1]), "group" if scheme.group else "channel", not scheme.zero_points)
    inputs = integers(8, "token", dynamic=True) if scheme.activations == "dynamic" else integers(8, "tensor")
    return {
        "targets": targets,
        "format": _packing(scheme),
        "weights": weights | {"group_size": scheme.group},
        "input_activations": inputs if scheme.activations else None,
        "output_activations": None,
    }
