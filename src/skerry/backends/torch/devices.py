"""Which torch devices this machine has, their free memory, and what to say when it runs out."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from skerry.errors import SkerryError

LEAST_CAPABILITY = (8, 0)  # that the Triton kernels need


def check_present(kind: str, index: int) -> None:
    """A plug-in such as torch_npu registers its module as torch is imported."""
    if kind == "cpu":
        return
    module = getattr(torch, kind, None)
    present = module.device_count() if hasattr(module, "is_available") and module and module.is_available() else 0
    if index >= present:
        needs = {"cuda": "the `gpu` extra with a CUDA build of torch"}.get(kind, f"a torch that supports {kind}")
        raise SkerryError(
            f"Device {kind}:{index} is absent: torch {torch.__version__} finds {present} {kind.upper()} devices. "
            f"Run that part on the CPU with --map-device {kind}{f':{index}' if present else ''}=cpu or --device cpu, "
            f"or check the driver and install {needs}."
        )


def usable_cards() -> list[str]:
    """NVIDIA's, if the kernels run on them."""
    count = torch.cuda.device_count() if torch.version.cuda and torch.cuda.is_available() else 0
    usable = [index for index in range(count) if torch.cuda.get_device_capability(index) >= LEAST_CAPABILITY]
    if count and not usable:
        print(f"The {torch.cuda.get_device_name(0)} is too old for the GPU kernels. Using the CPU.", file=sys.stderr)
    return [f"cuda:{index}" for index in usable]


def free_bytes(name: str | torch.device) -> int | None:
    """Counts what torch holds and is not using. None where the device does not say."""
    device = torch.device(name)
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    module = getattr(torch, device.type, None)
    if module is None or not hasattr(module, "mem_get_info"):
        return None
    return int(module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device))


@contextmanager
def working_on(device: torch.device, task: str, remedy: str) -> Iterator[None]:
    """Send kernels to `device`, and explain it if its memory runs out."""
    try:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            yield
    except torch.OutOfMemoryError:
        raise SkerryError(f"The GPU {device} ran out of memory while {task}. {remedy}") from None


def release_memory() -> None:
    """Give back what torch keeps for later, on the cards and as pinned RAM."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        if hasattr(torch.accelerator, "empty_host_cache"):  # older versions keep it until the process ends
            torch.accelerator.empty_host_cache()
