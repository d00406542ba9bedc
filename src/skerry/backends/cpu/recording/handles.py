"""What stands for a tensor while a forward pass is recorded, and how neighbouring row operations fuse."""

from dataclasses import dataclass, field

import numpy as np

from skerry.backends.cpu.descriptor import RowSet
from skerry.backends.cpu.kernels.activations import Encoding, encoded_bytes
from skerry.backends.cpu.kernels.rows import Rows, RowSteps, Target, rows
from skerry.backends.cpu.program import Argument, Arguments, Buffer, Call
from skerry.backends.cpu.vector import InstructionSet, compile_kernel
from skerry.ops import Norm


@dataclass(eq=False)
class RowPass:
    """A call of the row kernel that later operations can still add to: a norm, and the encodings they read."""

    rows: RowSet
    width: int
    source: Buffer
    source_rows: np.ndarray  # [tokens], or [tokens, mixed] with `mix_weights`
    mix_weights: Buffer | None = None
    residual: Buffer | None = None
    source_scale: float = 1.0
    sum: Buffer | None = None
    norm: Norm | None = None
    encoded: dict[Encoding, Buffer] = field(default_factory=dict)

    def encode(self, encoding: Encoding) -> Buffer:
        return self.encoded.setdefault(encoding, Buffer(self.rows, encoded_bytes(encoding, self.width)))

    def call(self, isa: InstructionSet) -> Call:
        mixed = 0 if self.mix_weights is None else self.source_rows.shape[1]
        steps = RowSteps(self.width, mixed, self.residual is not None, self.norm is not None, tuple(self.encoded))
        optional: dict[str, Argument | None] = {
            "mix_weights": self.mix_weights,
            "residual": self.residual,
            "sum": self.sum,
        }
        if self.norm:
            optional |= {"norm_weight": self.norm.weight.floats(), "epsilon": self.norm.epsilon}
        arguments = Arguments(
            Rows,
            source=self.source,
            source_rows=self.source_rows,
            source_scale=self.source_scale,
            targets=[Arguments(Target, rows=buffer) for buffer in self.encoded.values()],
            **{name: value for name, value in optional.items() if value is not None},
        )
        return Call(compile_kernel(isa, rows, steps), arguments, self.rows.count)


@dataclass(eq=False)
class Tensor:
    """At least one of the last three fields is set."""

    rows: RowSet
    width: int
    buffer: Buffer | None = None  # holds it as floats
    encoder: RowPass | None = None  # a recorded pass that ends in this tensor, and so can write it in any encoding
    deferred: RowPass | None = None  # a pass that would make it, not yet recorded because it may fuse with an `add`
