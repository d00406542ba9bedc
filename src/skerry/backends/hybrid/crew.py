"""The workers that a placement calls for."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import torch

from skerry.backends.cpu.feedforwards import CpuFeedforwards
from skerry.backends.hybrid.exchange import Exchange
from skerry.backends.hybrid.sharing import Away, Phase, Workers
from skerry.backends.hybrid.streaming import Conveyor
from skerry.backends.hybrid.subsets import Subset
from skerry.backends.hybrid.workers import CpuWorker, DeviceWorker, Loaded, Worker, torch_device
from skerry.layers.decoder import Decoder, find
from skerry.layers.feedforward import RoutedExperts
from skerry.ops import Feedforward
from skerry.planning.placement import Device, Placement, Split
from skerry.weights import Weight


class Crew:
    def __init__(self, decoder: Decoder, placement: Placement, threads: int) -> None:
        torch.set_num_threads(threads)
        self.phase, splits = Phase(), placement.splits
        active = {layer.experts: layer.routing.active for layer in find(decoder, RoutedExperts)}
        self._rest = {whole: Subset.without(whole, split.kept) for whole, split in splits.items()}
        self._cpu = self._native(placement, active, threads)
        streamed = self._streamed(splits)

        self.away: dict[int, dict[Feedforward, Away]] = defaultdict(dict)  # by block
        exchanges: dict[Device, Exchange] = {}
        for home, block, whole in _split_layers(decoder, placement):
            if home.backend != "cpu" and home not in exchanges:
                sizes = placement.step_tokens, whole.gate.weight.shape[-1], max(active.values(), default=0)
                exchanges[home] = Exchange(torch_device(home), *sizes)
            split, for_prompts = splits[whole], None
            if split.prompt_device:
                for_prompts = streamed.get(whole) or self._resident(whole, split.prompt_device)
            workers = Workers(self._resident(whole, split.device), for_prompts)
            self.away[block][whole] = Away(whole, split, home, exchanges.get(home), workers, self.phase)

    def counts(self) -> dict[int, np.ndarray]:
        return {block: away.counts for block, own in self.away.items() for away in own.values() if away.counts.any()}

    def close(self) -> None:
        if self._cpu:
            self._cpu.close()
        for own in self.away.values():
            own.clear()

    def _native(self, placement: Placement, active: Mapping[Feedforward, int], threads: int) -> CpuFeedforwards | None:
        layers = {
            self._rest[whole].feedforward: active.get(whole, 0)
            for whole, split in placement.splits.items()
            if any(device.backend == "cpu" for device in split.devices)
        }
        experts = tuple(layer for layer, count in layers.items() if count)
        return CpuFeedforwards(layers, threads, pool_for(placement, experts)) if layers else None

    def _resident(self, whole: Feedforward, device: Device) -> Worker:
        rest = self._rest[whole]
        if self._cpu and device.backend == "cpu":
            return CpuWorker(self._cpu, rest)
        loaded = Loaded(rest.feedforward, device)
        return DeviceWorker(device, rest, lambda: loaded)

    def _streamed(self, splits: Mapping[Feedforward, Split]) -> dict[Feedforward, Worker]:
        workers: dict[Feedforward, Worker] = {}
        staged: defaultdict[Device, list[Feedforward]] = defaultdict(list)
        for whole, split in splits.items():
            if (device := split.prompt_device) and not device.is_host:
                rest = self._rest[whole]
                workers[whole] = DeviceWorker(device, rest, partial(Loaded, rest.feedforward, device))
                if split.staged:
                    staged[device].append(whole)
        for device, layers in staged.items():
            conveyor = Conveyor([self._rest[whole].feedforward for whole in layers], device)
            for index, whole in enumerate(layers):
                workers[whole] = DeviceWorker(device, self._rest[whole], partial(conveyor.bring, index))
        return workers


def _split_layers(decoder: Decoder, placement: Placement) -> Iterator[tuple[Device, int, Feedforward]]:
    """Each with its block's device and number."""
    for index, block in enumerate(decoder.blocks):
        for whole in find(block, Feedforward):
            if whole in placement.splits:
                yield placement.home(index + 1), index, whole


def pool_for(placement: Placement, experts: tuple[Feedforward, ...]) -> int | None:
    """The part of the host's pool that goes to these experts."""
    host = next(share for share in placement.shares if share.device.is_host)
    own = sum(weight.nbytes for weight in find(experts, Weight))
    return None if host.pool_bytes is None else min(host.pool_bytes * own // host.expert_bytes, host.pool_bytes)
