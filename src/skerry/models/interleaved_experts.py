"""Experts as gpt-oss stores them: with biases, and with the gate's and the up projection's outputs alternating."""

from dataclasses import replace

import numpy as np

from skerry.formats import Format, GroupedFormat
from skerry.models.names import EXPERTS, Name
from skerry.models.settings import TABLE, TEXT, Setting, Settings
from skerry.models.tensors import Tensors
from skerry.ops import Linear
from skerry.weights import Part, computed, picked_rows, transposed
from skerry.weights.parts import picked_from_both

_QUANTIZATION = Setting("quantization_config", None, TABLE)
WRITER_VERSION = Setting("transformers_version", None, TEXT)
HALVING_METHODS = ("gptq", "awq", "auto-round")


def keeps_halves(settings: Settings) -> bool:
    """Whether each expert's `gate_proj` and `up_proj` are only the two halves of the alternating rows.

    That is how GPTQModel and auto-round cut them since transformers 5. Other tools part gates from ups.
    """
    method = str((settings.peek(_QUANTIZATION) or {}).get("quant_method")).lower()
    return method in HALVING_METHODS and not (settings.peek(WRITER_VERSION) or "").startswith("4.")


def interleaved_experts(
    tensors: Tensors, layer: int, experts: int, width: int, inner: int, halves: bool
) -> tuple[Linear, ...]:
    """Gate, up and down."""

    def each_expert(name: Name) -> Name:
        return Name(name.huggingface.replace("experts.", "experts.{expert}."), name.gguf, "expert")

    def separate(name: Name, shape: tuple[int, ...], outputs: slice, suffix: str) -> tuple[Part, ...]:
        if not halves or outputs.step == 1:
            return tensors.parts(each_expert(name), layer, shape, suffix)
        both = (tensors.parts(each_expert(half), layer, shape, suffix) for half in (EXPERTS.gate, EXPERTS.up))
        pairs = list(zip(*both, strict=True))
        for first, second in pairs:
            if not _are_alike(first.format, second.format):
                tensors.refuse(f"{first.name} and {second.name} are halves of one matrix, but differ in format")
        return tuple(picked_from_both(first, second, np.arange(2 * inner)[outputs]) for first, second in pairs)

    def linear(name: Name, fused: str, rows: int, columns: int, outputs: slice) -> Linear:
        stored, shape = Name(f"mlp.experts.{fused}", name.gguf, "expert"), (experts, rows, columns)
        stored_rows = rows * outputs.step
        is_split = tensors.has(each_expert(name), layer)  # as some quantizers leave them

        def weight() -> tuple[Part, ...]:
            if is_split:
                return separate(name, shape, outputs, "weight")
            if tensors.has(stored, layer, ""):  # only unquantized files have a column for each output
                whole = transposed(*tensors.parts(stored, layer, (experts, columns, stored_rows), ""))
            else:
                (whole,) = tensors.parts(stored, layer, (experts, stored_rows, columns))
            if outputs.step == 1:
                return (whole,)
            return (picked_rows(whole, np.arange(experts * stored_rows).reshape(experts, -1)[:, outputs]),)

        def bias() -> tuple[Part, ...]:
            if is_split:
                return separate(name, shape[:2], outputs, "bias")
            biases = Name(f"{stored.huggingface}_bias", f"{name.gguf}.bias", "expert")
            (whole,) = tensors.parts(biases, layer, (experts, stored_rows), "")
            return (computed(whole, shape[:2], lambda values: values[:, outputs]),)

        return Linear(tensors.made(name, layer, shape, weight), tensors.made(name, layer, shape[:2], bias, "bias"))

    return (
        linear(EXPERTS.gate, "gate_up_proj", inner, width, np.s_[0::2]),
        linear(EXPERTS.up, "gate_up_proj", inner, width, np.s_[1::2]),
        linear(EXPERTS.down, "down_proj", width, inner, np.s_[::1]),
    )


def _are_alike(first: Format, second: Format) -> bool:
    if not (isinstance(first, GroupedFormat) and isinstance(second, GroupedFormat)):
        return first == second
    one, other = (each.column_groups() if each.column_groups else () for each in (first, second))
    return np.array_equal(one, other) and replace(first, column_groups=None) == replace(second, column_groups=None)
