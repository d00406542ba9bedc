"""Operations that read a matrix."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from skerry.backends.torch.ops.step import Step
from skerry.formats import GroupedFormat, InputRounding
from skerry.ops import Activation, Feedforward, Linear
from skerry.weights import Weight

_DECODED_AT_ONCE = 1 << 22  # weights; a large head never exists as floats all at once


def rounded_input(x: Tensor, rounding: InputRounding) -> Tensor:
    if rounding.static:
        scale, zero = x.new_tensor(rounding.static())
    else:
        low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
        scale = torch.maximum(-low, high) / 127.5 if rounding.symmetric else (high - low) / 255
        scale = scale.clamp(min=torch.finfo(x.dtype).tiny)
        zero = torch.zeros_like(scale) if rounding.symmetric else (-128 - low / scale).round()
    rounded: Tensor = ((x / scale + zero).round().clamp(-128, 127) - zero) * scale
    return rounded


def activated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    if (limit := activation.limit) is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    opened = silu(gate) if activation.sharpness == 1 else gate * (gate * activation.sharpness).sigmoid()
    return opened * (up + activation.up_offset if activation.up_offset else up)


class ProductOps(Step):
    def embed(self, table: Weight, scale: float) -> Tensor:
        tokens = torch.tensor([int(token) for chunk in self.chunks for token in chunk.tokens], device=self.device)
        return self.weights.floats(table, (tokens,)) * scale

    def linear(self, x: Tensor, *linears: Linear) -> tuple[Tensor, ...]:
        return tuple(self._product(x, linear) for linear in linears)

    def feedforward(self, x: Tensor, feedforward: Feedforward) -> Tensor:
        return self._gated(x, feedforward)

    def _product(self, x: Tensor, linear: Linear, *expert: int) -> Tensor:
        rows, columns = linear.weight.shape[-2:]
        parts = linear.weight.parts
        format = parts[expert[0] if len(parts) > 1 else 0].format
        if isinstance(format, GroupedFormat) and format.input_rounding:
            x = rounded_input(x, format.input_rounding)
        step = max(1, _DECODED_AT_ONCE // columns)
        tiles = (self.weights.floats(linear.weight, (*expert, slice(row, row + step))) for row in range(0, rows, step))
        y = torch.cat([x @ tile.T for tile in tiles], -1)
        return (y + self.weights.floats(linear.bias, expert) if linear.bias else y) * linear.scale

    def _gated(self, x: Tensor, parts: Feedforward, *expert: int) -> Tensor:
        gate, up = self._product(x, parts.gate, *expert), self._product(x, parts.up, *expert)
        return self._product(activated(gate, up, parts.activation), parts.down, *expert)
