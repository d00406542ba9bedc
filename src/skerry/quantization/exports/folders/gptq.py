"""Writing GPTQ, whose layout `layouts/gptq.py` describes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from skerry.checkpoints.safetensors_writer import TensorInfo
from skerry.formats import F16, FloatFormat, GroupedFormat, GroupedScheme
from skerry.layouts.modules import packed
from skerry.quantization.exports.folders.dialect import Dialect, Listed, commonest_scheme, fields_of

_IN_A_BLOCK = re.compile(r"(?:model\.|language_model\.)+layers\.(\d+)\.(.+)")


class Gptq(Dialect):
    has_short_groups = True
    config_file = "quantize_config.json"

    def adapted(self, scheme: GroupedScheme, floats: FloatFormat) -> GroupedScheme:
        return replace(scheme, scale=F16)

    def tensors(self, module: str, rows: int, format: GroupedFormat) -> list[TensorInfo]:
        return [
            TensorInfo(f"{module}.qweight", "I32", (format.scales_offset // 4, rows)),
            TensorInfo(f"{module}.scales", format.scale.name, (format.groups, rows)),
            TensorInfo(f"{module}.qzeros", "I32", (format.groups, rows * format.bits // 32)),
            TensorInfo(f"{module}.g_idx", "I32", (format.columns,)),
        ]

    def arrays(self, stored: np.ndarray, format: GroupedFormat, all_symmetric: bool) -> list[np.ndarray]:
        words, scales, zeros = fields_of(stored, format)
        points = packed(zeros.T - 1 if all_symmetric else zeros.T, format.bits)
        return [words.T, scales.T, points, np.arange(format.columns, dtype=np.int32) // format.group]

    def config(self, listed: Sequence[Listed]) -> Mapping[str, Any]:
        usual = commonest_scheme(listed)
        others: dict[GroupedScheme | None, list[Listed]] = {None: []}  # first, as the first match decides
        for each in listed:
            if each.scheme != usual:
                others.setdefault(each.scheme, []).append(each)
        dynamic = {
            ("+:" if scheme else "-:") + pattern: _settings(scheme) if scheme else {}
            for scheme, group in others.items()
            for pattern in module_patterns(group)
        }
        # Every reader takes version 1, but it cannot hold a zero point of 0.
        version = "gptq_v2" if any(each.scheme and each.scheme.zero_points for each in listed) else "gptq"
        fixed = {"desc_act": False, "lm_head": False, "pack_dtype": "int32", "checkpoint_format": version}
        quantized = [name for each in listed if each.scheme for name in each.names]  # transformers reads only this list
        modules = {"modules_in_block_to_quantize": [quantized], "dynamic": dynamic}
        return {"quant_method": "gptq", **_settings(usual), **fixed, **modules}

    def caveats(self, listed: Sequence[Listed]) -> list[str]:
        schemes, caveats = {each.scheme for each in listed if each.scheme}, []
        if any(scheme.element in ("int2", "int3") or scheme.zero_points for scheme in schemes):
            caveats.append("vLLM loads GPTQ only at 4 or 8 bits with no zero points. Try --format compressed-tensors.")
        if len(schemes) > 1:
            caveats.append("transformers by itself will not load a GPTQ folder that mixes formats.")
        return caveats


def _settings(scheme: GroupedScheme) -> dict[str, int | bool]:
    return {"bits": int(scheme.element[-1]), "group_size": scheme.group or -1, "sym": not scheme.zero_points}


def module_patterns(listed: Iterable[Listed]) -> list[str]:
    """Readers put different wrappers around the decoder, so a block's module is matched from its layer on."""
    patterns: dict[str, None] = {}
    layers: dict[str, dict[str, None]] = defaultdict(dict)
    for each in listed:
        ending = r"(\..+)?$" if each.are_experts else "$"
        for name in filter(None, (*each.names, each.fused_name)):
            if inside := _IN_A_BLOCK.fullmatch(name):
                module = re.escape(inside[2]).replace("self_attn", "(self_)?attn")  # as vLLM's gpt-oss has it
                layers[module + ending][inside[1]] = None
            else:
                patterns[rf"(.*\.)?{re.escape(name.removeprefix('model.'))}{ending}"] = None
    return [*patterns, *(rf".*\.layers\.({'|'.join(numbers)})\.{module}" for module, numbers in layers.items())]
