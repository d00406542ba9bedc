"""Which devices a model may use, and how much memory each has. A machine without a card never imports torch."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec

from skerry import extras
from skerry.cache.layout import KeysAndValues
from skerry.engine.arguments import check_choice, whole_number
from skerry.layers.decoder import Decoder, find
from skerry.machine import default_threads, free_memory, has_nvidia_driver, memory_limit
from skerry.ops import Linear
from skerry.planning.placement import Device, Hardware
from skerry.progress import note
from skerry.rules import Rule
from skerry.rules.devices import device_named, mapped_device

_MOST_THREADS = 1024
_SHARE_OF_FREE = 0.95  # of RAM, unless `memory` says otherwise
_LEAST_MEMORY_BESIDE_A_CARD = 2 << 30  # importing torch would break a smaller --memory


@dataclass(frozen=True)
class Devices:
    """What the options ask for. Memory is read only by `hardware`, since another model may take some meanwhile."""

    host: Device
    threads: int
    accelerators: tuple[Device, ...]
    automatic: bool  # whether they were found and not asked for
    memory: int | None = None  # the most that may be taken of RAM
    gpu_memory: int | None = None  # and of each accelerator

    def hardware(self, rules: Iterable[Rule] = ()) -> Hardware:
        named: dict[str, Device] = {}
        for rule in rules:
            for name in (rule.generate_device, rule.prefill_device):
                if name and name not in named:
                    named[name] = _present(name, self.host, rule.origin)
        measured = {device: self._measured(device) for device in {self.host, *self.accelerators, *named.values()}}
        accelerators = [measured[device] for device in self.accelerators]
        if self.automatic:
            accelerators.sort(key=lambda device: -(device.memory or 0))
        named = {name: measured[device] for name, device in named.items()}
        return Hardware(measured[self.host], tuple(accelerators), named)

    def suiting(self, decoder: Decoder) -> "Devices":
        """Without its kernels a GPU is slower than the CPU, so one that was not asked for is then left alone."""
        if not (self.automatic and self.accelerators):
            return self
        from skerry.backends.triton.coverage import covered

        formats = {part.format for linear in find(decoder, Linear) for part in linear.weight.parts}
        return self if covered((*formats, *find(decoder, KeysAndValues))) else self.on_cpu()

    def on_cpu(self) -> "Devices":
        return replace(self, accelerators=())

    def _measured(self, device: Device) -> Device:
        sizes: tuple[int | None, ...]
        if device.is_host:
            sizes = memory_limit(), int(free_memory() * _SHARE_OF_FREE) if self.memory is None else self.memory
        else:
            from skerry.backends.torch.devices import free_bytes

            sizes = free_bytes(device.name), self.gpu_memory
        return replace(device, memory=min((size for size in sizes if size is not None), default=None))


def check_threads(threads: int | None) -> int:
    return default_threads() if threads is None else whole_number("threads", threads, 1, _MOST_THREADS)


def choose_devices(
    device: str,
    backend: str,
    threads: int | None,
    device_map: Mapping[str, str],
    memory: int | None = None,
    gpu_memory: int | None = None,
) -> Devices:
    """Refuses what this machine or installation cannot do, before any weights are fetched."""
    check_choice("backend", backend, "auto", "torch")
    host, threads = Device("cpu", "torch" if backend.lower() == "torch" else "cpu"), check_threads(threads)
    automatic = str(device).strip().lower() == "auto"
    may_look = host.backend == "cpu" and (memory is None or memory >= _LEAST_MEMORY_BESIDE_A_CARD)
    names = (_cards() if may_look else []) if automatic else str(device).split(",")
    chosen = dict.fromkeys(_present(mapped_device(name, device_map), host) for name in names)
    if host.backend == "torch":
        extras.require("torch", "torch", "The torch backend")
    return Devices(
        host, threads, tuple(device for device in chosen if not device.is_host), automatic, memory, gpu_memory
    )


def tuning_devices(device: str) -> list[str]:
    extras.require("torch", "tune", "--effort tuned")
    backend = "auto" if str(device).strip().lower() == "auto" else "torch"  # a card that is named needs no Triton
    return [each.name for each in choose_devices(device, backend, None, {}).accelerators] or ["cpu"]


def _cards() -> list[str]:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not has_nvidia_driver():
        return []
    if not (find_spec("torch") and find_spec("triton")):
        return []
    try:
        from skerry.backends.torch.devices import usable_cards

        return usable_cards()
    except (ImportError, OSError, RuntimeError) as error:
        note(f"Using the CPU, because torch cannot start: {error}")
        return []


def _present(name: str, host: Device, rule: str | None = None) -> Device:
    """`cpu:1` and up are the torch backend on the CPU, taken as accelerators, so that any plan can be tried."""
    kind, _, number = device_named(name).partition(":")
    index = int(number or 0)
    if kind == "cpu" and not index:
        return host
    extra = "gpu" if kind == "cuda" else "torch"
    extras.require("torch", extra, f"Device {name}", otherwise=f", or give --map-device {kind}=cpu.")
    from skerry.backends.torch.devices import check_present

    check_present(kind, index, rule)
    fused = kind == "cuda" and host.backend != "torch"
    if fused:
        extras.require("triton", "gpu", f"Device {name}")
    return Device(f"{kind}:{index}", "triton" if fused else "torch")
