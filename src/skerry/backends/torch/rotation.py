"""Rotary position encoding."""

import torch


def rotate(x: torch.Tensor, turns: torch.Tensor, interleaved: bool) -> torch.Tensor:
    """x is [..., channels], and turns is [..., 2, pairs] as in `Rotation.table`."""
    cos, sin = turns.unbind(-2)
    turning, rest = x.tensor_split([2 * cos.shape[-1]], -1)
    pairs, axis = ((cos.shape[-1], 2), -1) if interleaved else ((2, cos.shape[-1]), -2)
    first, second = turning.unflatten(-1, pairs).unbind(axis)
    turned = torch.stack((first * cos - second * sin, second * cos + first * sin), axis)
    return torch.cat((turned.flatten(-2), rest), -1)
