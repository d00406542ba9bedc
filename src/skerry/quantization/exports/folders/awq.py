"""Writing AWQ's GEMM layout, which `layouts/awq.py` describes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from skerry.checkpoints.safetensors_writer import TensorInfo
from skerry.errors import SkerryError
from skerry.formats import F16, FloatFormat, GroupedFormat, GroupedScheme, format_name
from skerry.layouts.awq import packed_outputs
from skerry.layouts.modules import packed
from skerry.quantization.exports.folders.dialect import Dialect, Listed, fields_of
from skerry.quantization.exports.folders.gptq import module_patterns


class Awq(Dialect):
    mixes_schemes = False

    def adapted(self, scheme: GroupedScheme, floats: FloatFormat) -> GroupedScheme:
        return replace(scheme, zero_points=True, scale=F16)

    def tensors(self, module: str, rows: int, format: GroupedFormat) -> list[TensorInfo]:
        return [
            TensorInfo(f"{module}.qweight", "I32", (format.columns, rows // 8)),
            TensorInfo(f"{module}.scales", format.scale.name, (format.groups, rows)),
            TensorInfo(f"{module}.qzeros", "I32", (format.groups, rows // 8)),
        ]

    def arrays(self, stored: np.ndarray, format: GroupedFormat, all_symmetric: bool) -> list[np.ndarray]:
        words, scales, zeros = fields_of(stored, format)
        return [packed_outputs(words), scales.T, packed_outputs(packed(zeros, 4))[: format.groups]]

    def config(self, listed: Sequence[Listed]) -> Mapping[str, Any]:
        scheme, *others = dict.fromkeys(each.scheme for each in listed if each.scheme)
        if others:
            raise SkerryError(
                f"AWQ has one group size for a model, so it cannot mix {format_name(scheme)} with "
                f"{format_name(others[0])}. Give the rules that size, or use --format compressed-tensors."
            )
        plain = [each for each in listed if not each.scheme]
        return {
            "quant_method": "awq",
            "version": "gemm",
            "bits": 4,
            "group_size": scheme.group or -1,
            "zero_point": True,
            "modules_to_not_convert": [name for each in plain for name in each.names],
            "dynamic": {f"-:{pattern}": {} for pattern in module_patterns(plain)},  # the same, for GPTQModel
        }

    def caveats(self, listed: Sequence[Listed]) -> list[str]:
        return []
