"""A placement under construction, and what it takes of each device."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from skerry.planning.placement.capacity import STEP_TOKENS
from skerry.planning.placement.pieces import Branch, Piece
from skerry.planning.placement.plan import Device, Footprint, Share, Split

_TORCH_BYTES = 1 << 30  # of RAM, for torch and a device's libraries
_DEVICE_BYTES = 512 << 20  # for logits, kernels, the repacking of weights, and what the allocator leaves unused
_PACKING = 1.04  # the most that a weight grows by as it is repacked for Triton


@dataclass
class Draft:
    host: Device
    homes: dict[Piece, Device]
    splits: dict[Branch, Split] = field(default_factory=dict)  # any other branch is all at its block's home
    step_tokens: int = STEP_TOKENS
    footprint: Footprint = field(default_factory=Footprint)

    def branches(self) -> Iterator[tuple[Piece, Branch]]:
        return ((piece, branch) for piece in self.homes for branch in piece.branches)

    def devices(self) -> list[Device]:
        away = (device for split in self.splits.values() for device in split.devices)
        return list(dict.fromkeys((self.host, *self.homes.values(), *away)))

    def share(self, device: Device) -> Share:
        own = [piece for piece, home in self.homes.items() if home == device]
        held = [(branch, self._held(branch, self.homes[piece], device)) for piece, branch in self.branches()]
        weights = sum({weight: size for piece in own for weight, size in piece.weights.items()}.values())
        caches = any(piece.cache_bytes_per_token for piece in own)
        experts = sum(size for branch, size in held if branch.experts)
        growth = math.ceil(experts * (self.footprint.expert_growth - 1)) if device.backend == "cpu" else 0
        return Share(
            device,
            on_device(weights + sum(size for _, size in held), device) + growth,
            experts + growth,
            self._working(device, own),
            sum(piece.cache_bytes_per_token for piece in own),
            sum(piece.state_bytes_per_sequence for piece in own),
            working_bytes_per_token=self.footprint.working_bytes_per_token if device.is_host and caches else 0,
        )

    def spare(self, device: Device, tokens: int, sequences: int = 1) -> float:
        return math.inf if device.memory is None else device.memory - self.share(device).bytes_for(tokens, sequences)

    def _held(self, branch: Branch, home: Device, device: Device) -> int:
        if not (split := self.splits.get(branch)):
            return branch.bytes if home == device else 0
        away = away_bytes(branch, split)
        is_there = device == split.device or (device == split.prompt_device and device.is_host)
        return (branch.bytes - away if home == device else 0) + (away if is_there else 0)

    def _working(self, device: Device, own: list[Piece]) -> int:
        streamed = {b: s for b, s in self.splits.items() if s.prompt_device and not s.prompt_device.is_host}
        if device.is_host:
            staged = sum(away_bytes(branch, split) for branch, split in streamed.items() if split.staged)
            longer = _activations(own, self.step_tokens - STEP_TOKENS)
            return self.footprint.working_bytes + (_TORCH_BYTES if len(self.devices()) > 1 else 0) + longer + staged
        layer = max((branch.bytes for branch, split in streamed.items() if split.prompt_device == device), default=0)
        # A recorded step has memory of its own, and one layer is copied in while another is in use.
        recorded = _activations(list(self.homes), min(self.step_tokens, STEP_TOKENS))
        return _DEVICE_BYTES + _activations(list(self.homes), self.step_tokens) + recorded + 2 * layer


def away_bytes(branch: Branch, split: Split) -> int:
    return branch.bytes - branch.bytes * len(split.kept) // max(branch.experts, 1)


def on_device(size: float, device: Device) -> int:
    return math.ceil(size * _PACKING if device.backend == "triton" else size)


def _activations(pieces: list[Piece], tokens: int) -> int:
    return 4 * tokens * max((piece.floats_per_token for piece in pieces), default=0)
