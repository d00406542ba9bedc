"""The least that the heavy stages must read and multiply, for profiles."""

import math
import re
from collections.abc import Sequence

import numpy as np

from skerry.backends.cpu.clock import Label, Work
from skerry.backends.cpu.descriptor import Descriptor, RowSet
from skerry.backends.cpu.kernels.activations import Floats, encoding_for
from skerry.backends.cpu.kernels.slots import Run
from skerry.backends.cpu.packing import Packed
from skerry.backends.cpu.vector import InstructionSet
from skerry.cache.state import RecurrentState
from skerry.ops import Heads

ROUTER, ATTENTION = Label("router"), Label("attention")
_OPERATIONS = (("router", "router"), ("expert", "experts"), ("head", "head"), ("embedding", "head"))
_COUNT, _POSITION = (Run.names.index(name) for name in ("count", "position"))


def product_label(matrices: Sequence[Packed], rows: RowSet, isa: InstructionSet) -> Label:
    def work() -> Work:
        totals = np.zeros(len(Work._fields))
        for packed in matrices:
            counts = rows.rows_by_expert(len(packed.matrices))
            in_floats = [isinstance(encoding_for(shape.layout, isa), Floats) for shape in packed.shapes]
            floats, each = counts @ np.array(in_floats)[packed.shape_of], math.prod(packed.weight.shape[-2:])
            totals += packed.sizes @ (counts > 0), (counts.sum() - floats) * each, floats * each
        return Work(*totals)

    name = " + ".join(re.sub(r"^blk\.\d+\.|\.weight$", "", packed.weight.gguf_name) for packed in matrices)
    return Label(dict(_OPERATIONS).get(matrices[0].weight.role, "products"), name, work)


def attention_label(heads: Heads, step: Descriptor, reach: int) -> Label:
    """A token reads at most `reach` others."""

    def work() -> Work:
        read = pairs = 0
        for count, position in step.runs[: step.run_count[0], [_COUNT, _POSITION]].tolist():
            read += min(position, reach - 1) + count
            pairs += sum(min(seen, reach) for seen in range(position + 1, position + count + 1))
        cache = heads.cache
        products = pairs * heads.queries * (cache.head_size + cache.value_size)
        return Work(read * cache.entry_bytes, *((2 * products, 0) if cache.codes else (0, products)))

    return Label("attention", work=work)


def recurrent_label(state: RecurrentState, step: Descriptor, multiply_adds: int) -> Label:
    """`multiply_adds` is for each token."""
    return Label(
        "recurrent",
        work=lambda: Work(step.run_count[0] * state.bytes_per_sequence, 0, step.tokens.count[0] * multiply_adds),
    )
