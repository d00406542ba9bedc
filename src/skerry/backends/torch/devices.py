"""Which torch devices this machine has, their free memory, and what to say when it runs out."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from skerry.errors import SkerryError
from skerry.progress import note

LEAST_CAPABILITY = (8, 0)  # that the Triton kernels need


def check_present(kind: str, index: int, rule: str | None = None) -> None:
    """`rule` is the origin of one that names it. A plug-in such as torch_npu registers as torch is imported."""
    if kind == "cpu":
        return
    module = getattr(torch, kind, None)
    present = module.device_count() if hasattr(module, "is_available") and module and module.is_available() else 0
    if index >= present:
        needs = {"cuda": "the `gpu` extra with a CUDA build of torch"}.get(kind, f"a torch that supports {kind}")
        part, otherwise = (f"Run what {rule} puts there", "") if rule else ("Run the model", " or --device cpu")
        raise SkerryError(
            f"Device {kind}:{index} is absent: torch {torch.__version__} finds {present} {kind.upper()} devices. "
            f"{part} on the CPU with --map-device {kind}{f':{index}' if present else ''}=cpu{otherwise}, "
            f"or check the driver and install {needs}."
        )


def usable_cards() -> list[str]:
    """NVIDIA's, if the kernels run on them."""
    count = torch.cuda.device_count() if torch.version.cuda and torch.cuda.is_available() else 0
    usable = []
    for name in (f"cuda:{index}" for index in range(count)):
        if torch.cuda.get_device_capability(name) < LEAST_CAPABILITY:
            note(f"Not using {name}: the {torch.cuda.get_device_name(name)} is too old for the GPU kernels.")
            continue
        try:
            free_bytes(name)
            usable.append(name)
        except SkerryError as error:
            note(str(error))
    return usable


def free_bytes(name: str | torch.device) -> int | None:
    """Counts what torch holds and is not using. None where the device does not say."""
    device = torch.device(name)
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    module = getattr(torch, device.type, None)
    if module is None or not hasattr(module, "mem_get_info"):
        return None
    try:
        free = module.mem_get_info(device)[0]  # the first call that needs a context, for which a card may have no room
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise SkerryError(f"Cannot use {device} ({cause}). Another program may have all of it.") from None
    return int(free + module.memory_reserved(device) - module.memory_allocated(device))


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
