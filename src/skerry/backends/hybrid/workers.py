"""Whatever computes the experts, or the MLP, that are away from their block."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from skerry.backends.cpu.feedforwards import CpuFeedforwards
from skerry.backends.hybrid.subsets import Subset
from skerry.backends.torch.devices import working_on
from skerry.backends.torch.ops import TorchOps
from skerry.backends.torch.weights import TorchWeights
from skerry.executor import Chunk
from skerry.layers.decoder import find
from skerry.ops import Feedforward, Routes, Routing
from skerry.planning.placement import Device
from skerry.weights import Weight

LESS_ON_DEVICE = "Close other programs that use it, or set a smaller --gpu-memory."
_ANY_STEP = (Chunk((0,), 0, (0,), 0),)  # products do not look at their step


class Worker(Protocol):
    def run(self, x: np.ndarray, routes: tuple[np.ndarray, ...], out: np.ndarray) -> None:
        """For experts, `routes` holds each token's choices among all of the layer's, and their weights."""


@dataclass(frozen=True)
class CpuWorker:
    layers: CpuFeedforwards
    subset: Subset

    def run(self, x: np.ndarray, routes: tuple[np.ndarray, ...], out: np.ndarray) -> None:
        if self.subset.numbers is not None:
            routes = self.subset.numbers[routes[0]], routes[1]
        self.layers.run(self.subset.feedforward, x, routes, out)


class Loaded:
    """One layer's weights on a torch device, and operations that read them."""

    def __init__(self, feedforward: Feedforward, device: Device) -> None:
        self.ops: Any
        where = torch_device(device)
        with working_on(where, "loading experts", LESS_ON_DEVICE):
            if device.backend == "triton":
                from skerry.backends.triton.ops import TritonOps
                from skerry.backends.triton.resident import Resident
                from skerry.backends.triton.step import Shape, Step

                resident = Resident((feedforward,), where)
                self.ops = TritonOps(_ANY_STEP, resident, Step(Shape.of(_ANY_STEP), 1, where))
                self.tensors = resident.matrices()
            else:
                weights = TorchWeights(where)
                for weight in find(feedforward, Weight):
                    weights.load(weight)
                self.ops, self.tensors = TorchOps(weights, _ANY_STEP), weights.tensors()


class DeviceWorker:
    """`bring` gives the weights, which need only last until it is next called for another layer."""

    def __init__(self, device: Device, subset: Subset, bring: Callable[[], Loaded]) -> None:
        self.device, self._where = device, torch_device(device)
        self._feedforward, self._numbers, self._bring = subset.feedforward, numbers_on(self._where, subset), bring

    def compute(self, x: Tensor, routes: Routes[Tensor] | None) -> Tensor:
        return apply(self._bring().ops, x, routes, self._feedforward, self._numbers)

    def run(self, x: np.ndarray, routes: tuple[np.ndarray, ...], out: np.ndarray) -> None:
        with working_on(self._where, f"computing {len(x)} tokens", LESS_ON_DEVICE):
            rows, *chosen = (torch.tensor(np.ascontiguousarray(each), device=self._where) for each in (x, *routes))
            moved = None
            if self._numbers is not None:
                moved = Routes(Routing(len(self._numbers), chosen[0].shape[1]), *chosen)
            out[:] = self.compute(rows, moved).numpy(force=True)


def apply(ops: Any, x: Tensor, routes: Routes[Tensor] | None, some: Feedforward, numbers: Tensor | None) -> Tensor:
    """The share of a subset's experts in each token's sum."""
    if routes is None or numbers is None:
        y: Tensor = ops.feedforward(x, some)
    else:
        choices = numbers.index_select(0, routes.experts.flatten()).view(routes.experts.shape)
        y = ops.experts(x, replace(routes, experts=choices), some)
    return y


def numbers_on(device: torch.device, subset: Subset) -> Tensor | None:
    return None if subset.numbers is None else torch.tensor(subset.numbers, device=device)


def torch_device(device: Device) -> torch.device:
    if device.backend != "triton":
        return torch.device(device.name)
    from skerry.backends.triton.device import open_device

    return open_device(device.name)
