"""Attention by the gated delta rule, whose memory is a matrix for each head in place of a cache."""

from dataclasses import dataclass
from typing import Literal

from skerry.errors import check_literal
from skerry.ops import Convolution, DeltaRule, Linear, Norm, Ops, T


@dataclass(frozen=True)
class DeltaAttention:
    inputs: tuple[Linear, ...]  # queries, keys and values, or one that gives all three
    convolutions: tuple[Convolution, ...]  # one for each of the inputs
    # Strengths and decays, or one that gives, key head by key head, its value heads' strengths and then their decays.
    controls: tuple[Linear, ...]
    rule: DeltaRule
    norm: Norm  # over each value head
    gate: Linear
    output: Linear
    gate_function: Literal["sigmoid", "silu"] = "silu"
    decay_up: Linear | None = None  # the second factor of a product of low rank
    gate_up: Linear | None = None

    def __post_init__(self) -> None:
        check_literal("Delta attention's `gate_function`", self.gate_function, ("sigmoid", "silu"))

    def forward(self, ops: Ops[T], x: T) -> T:
        gates, *products = ops.linear(x, self.gate, *self.inputs, *self.controls)
        inputs, controls = products[: len(self.inputs)], products[len(self.inputs) :]
        group = self.rule.state.shape[0] // self.rule.key_heads
        strengths, decays = ops.split(controls[0], group, group) if len(controls) == 1 else controls
        if self.decay_up:
            (decays,) = ops.linear(decays, self.decay_up)
        if self.gate_up:
            (gates,) = ops.linear(gates, self.gate_up)
        convolved = [ops.convolve(*pair) for pair in zip(inputs, self.convolutions, strict=True)]
        recalled = ops.norm(ops.delta_rule(convolved, decays, strengths, self.rule), self.norm)
        return ops.linear(ops.gate(recalled, gates, self.gate_function), self.output)[0]
