"""The coarse operations that a backend provides, and the records that parameterise them.

A layer's `forward` is written once over these. `T` is the backend's own handle on float32 [tokens, width], where the
tokens are those of every sequence in the step, laid end to end. Layers pass handles on and never look inside one.
"""

from typing import Protocol

from skerry.ops.attention import AttentionOps, Heads, Rotation
from skerry.ops.experts import ExpertGroups, ExpertOps, Routes, Routing
from skerry.ops.ngrams import NgramOps, NgramTable
from skerry.ops.products import Activation, Feedforward, Linear, ProductOps
from skerry.ops.recurrent import Convolution, DeltaRule, RecurrentOps
from skerry.ops.rows import Norm, RowOps, T
from skerry.ops.streams import StreamOps

__all__ = [
    "Activation",
    "Convolution",
    "DeltaRule",
    "ExpertGroups",
    "Feedforward",
    "Heads",
    "Linear",
    "NgramTable",
    "Norm",
    "Ops",
    "Rotation",
    "Routes",
    "Routing",
    "T",
]


class Ops(
    RowOps[T], ProductOps[T], ExpertOps[T], AttentionOps[T], RecurrentOps[T], StreamOps[T], NgramOps[T], Protocol[T]
):
    """One step's operations. The backend knows the step's tokens, positions and pages; the model does not."""
