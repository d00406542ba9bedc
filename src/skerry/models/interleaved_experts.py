"""Experts as gpt-oss stores them: with biases, and with the gate's and the up projection's outputs alternating."""

import numpy as np

from skerry.models import names
from skerry.models.names import Name
from skerry.models.tensors import Tensors
from skerry.ops import Linear
from skerry.weights import Part, computed, picked_rows, transposed


def interleaved_experts(tensors: Tensors, layer: int, experts: int, width: int, inner: int) -> tuple[Linear, ...]:
    """Gate, up and down."""

    def linear(name: Name, fused: str, rows: int, columns: int, outputs: slice) -> Linear:
        stored, shape = Name(f"mlp.experts.{fused}", name.gguf, "expert"), (experts, rows, columns)
        stored_rows = rows * outputs.step
        one_by_one = Name(name.huggingface.replace("experts.", "experts.{expert}."), name.gguf, "expert")
        is_split = tensors.has(one_by_one, layer)  # as some quantizers leave them

        def weight() -> tuple[Part, ...]:
            if is_split:
                return tensors.parts(one_by_one, layer, shape)
            if tensors.has(stored, layer, ""):  # only unquantized files have a column for each output
                whole = transposed(*tensors.parts(stored, layer, (experts, columns, stored_rows), ""))
            else:
                (whole,) = tensors.parts(stored, layer, (experts, stored_rows, columns))
            if outputs.step == 1:
                return (whole,)
            return (picked_rows(whole, np.arange(experts * stored_rows).reshape(experts, -1)[:, outputs]),)

        def bias() -> tuple[Part, ...]:
            if is_split:
                return tensors.parts(one_by_one, layer, shape[:2], "bias")
            biases = Name(f"{stored.huggingface}_bias", f"{name.gguf}.bias", "expert")
            (whole,) = tensors.parts(biases, layer, (experts, stored_rows), "")
            return (computed(whole, shape[:2], lambda values: values[:, outputs]),)

        return Linear(tensors.made(name, layer, shape, weight), tensors.made(name, layer, shape[:2], bias, "bias"))

    return (
        linear(names.EXPERTS.gate, "gate_up_proj", inner, width, np.s_[0::2]),
        linear(names.EXPERTS.up, "gate_up_proj", inner, width, np.s_[1::2]),
        linear(names.EXPERTS.down, "down_proj", width, inner, np.s_[::1]),
    )
