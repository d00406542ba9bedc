"""Weights on a torch device. They stay packed as they are stored, and become floats only while they are used."""

from dataclasses import replace

import torch

from skerry.formats.codec import dequantize_with
from skerry.weights import Weight, row_count

Index = tuple[int | slice | torch.Tensor, ...]


class TorchWeights:
    def __init__(self, device: str | torch.device = "cpu") -> None:
        self.device = torch.device(device)
        self._packed: dict[Weight, torch.Tensor] = {}
        self._experts: dict[Weight, list[Weight]] = {}
        self._substitutes: dict[Weight, torch.Tensor] = {}

    def packed(self, weight: Weight) -> torch.Tensor:
        """The stored bytes as uint8 [*shape[:-1], row bytes], read from the file at their first use."""
        if weight not in self._packed:
            data = torch.empty((len(weight.parts), weight.nbytes // len(weight.parts)), dtype=torch.uint8)
            for target, part in zip(data.numpy(), weight.parts, strict=True):
                target[:] = part.rows(0, row_count(part)).ravel()
            self._packed[weight] = data.view(*weight.shape[:-1], -1).to(self.device)
        return self._packed[weight]

    def load(self, weight: Weight) -> None:
        """Now, and not at its first use."""
        for each in self._unlike_experts(weight) or [weight]:
            self.packed(each)

    def tensors(self) -> list[torch.Tensor]:
        """All that is loaded."""
        return list(self._packed.values())

    def floats(self, weight: Weight, index: Index = ()) -> torch.Tensor:
        """`weight[index]` as float32. The index picks experts and rows, and only those are decoded."""
        if weight in self._substitutes:
            return self._substitutes[weight][index]
        if experts := self._unlike_experts(weight):
            chosen = torch.arange(len(experts), device=self.device)[index[:1]]
            matrices = [self.floats(experts[expert], index[1:]) for expert in chosen.flatten().tolist()]
            return torch.stack(matrices) if chosen.ndim else matrices[0]
        values: torch.Tensor = dequantize_with(torch, weight.format, self.packed(weight)[index])
        return values

    def _unlike_experts(self, weight: Weight) -> list[Weight]:
        """A weight for each expert if their formats differ, and otherwise none."""
        if weight not in self._experts:
            parts = weight.parts if any(part.format != weight.format for part in weight.parts) else ()
            self._experts[weight] = [replace(weight, shape=weight.shape[1:], parts=(part,)) for part in parts]
        return self._experts[weight]

    def substitute(self, weight: Weight, values: torch.Tensor) -> None:
        """Compute with these floats in place of the stored weight, so that gradients can reach them."""
        if values.shape != weight.shape:
            raise ValueError(f"{weight.name} has the shape {weight.shape}, not {tuple(values.shape)}")
        self._substitutes[weight] = values

    def clear(self) -> None:
        self._packed.clear()
        self._experts.clear()
        self._substitutes.clear()
