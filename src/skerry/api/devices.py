"""Which executor computes a model's steps, and how much memory it has to work in."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

from skerry.engine.arguments import check_choice, whole_number
from skerry.errors import SkerryError
from skerry.executor import CacheMemory, Executor, Limits
from skerry.layers.decoder import Decoder
from skerry.machine import default_threads, memory_limit

_MOST_THREADS = 1024


@dataclass(frozen=True)
class Device:
    name: str
    backend: Literal["cpu", "torch", "triton"]
    threads: int
    memory: int | None  # bytes, where the system says

    def start(self, decoder: Decoder, limits: Limits) -> tuple[Executor, CacheMemory]:
        if self.backend == "cpu":
            from skerry.backends.cpu.executor import CpuExecutor

            native = CpuExecutor(decoder, limits, threads=self.threads)
            return native, native.memory
        import torch

        from skerry.backends.torch.cache_memory import TorchMemory
        from skerry.backends.torch.executor import TorchExecutor

        if self.backend == "triton":
            from skerry.backends.triton.executor import TritonExecutor

            fused = TritonExecutor(decoder, limits, device=self.name)
            return fused, TorchMemory(fused, fused.resident.shared_cache, fused.resident.shared_states)
        torch.set_num_threads(self.threads)
        reference = TorchExecutor(decoder, limits, device=self.name)
        return reference, TorchMemory(reference, reference.cache, reference.states)


def check_threads(threads: int | None) -> int:
    return default_threads() if threads is None else whole_number("threads", threads, 1, _MOST_THREADS)


def choose_device(device: str, backend: str, threads: int | None) -> Device:
    """Refuses what this machine or installation cannot do, before any weights are fetched."""
    check_choice("backend", backend, "auto", "torch")
    name, reference, threads = str(device).lower(), backend.lower() == "torch", check_threads(threads)
    if name in ("auto", "cpu"):
        if reference:
            _require("torch", "The torch backend", extra="torch")
        return Device("cpu", "torch" if reference else "cpu", threads, memory_limit())
    cuda = re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)
    if not cuda:
        raise SkerryError(f"device {device!r} is not available. Use auto, cpu, cuda or cuda:N.")
    _require("torch", f"Device {name}", extra="gpu")
    import torch

    index, present = int(cuda[1] or 0), torch.cuda.device_count()
    if index >= present:
        raise SkerryError(
            f"Device {name} is absent: torch {torch.__version__} finds {present} CUDA devices. Use --device cpu, or "
            "check the driver and that the `gpu` extra was installed with a CUDA build of torch."
        )
    if not reference:
        _require("triton", f"Device {name}", extra="gpu")
    unused = torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)  # what a closed model left
    memory = torch.cuda.mem_get_info(index)[0] + unused
    return Device(f"cuda:{index}", "torch" if reference else "triton", threads, memory)


def _require(package: str, purpose: str, extra: str) -> None:
    if find_spec(package) is None:
        raise SkerryError(
            f"{purpose} needs {package}, which is not installed. "
            f'Install the `{extra}` extra: in your clone of Skerry, run pip install ".[{extra}]"'
        )
