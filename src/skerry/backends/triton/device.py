"""Finding the GPU, and saying what is wrong when it is absent or full."""

from subprocess import CalledProcessError

import torch
import triton

from skerry.backends.torch.devices import LEAST_CAPABILITY
from skerry.errors import SkerryError
from skerry.progress import note


def open_device(name: str) -> torch.device:
    """The CUDA device of that name. In Triton's interpreter, which is for tests, the CPU stands in for any."""
    if triton.knobs.runtime.interpret:
        return torch.device("cpu")
    if not (torch.version.cuda and torch.cuda.is_available()):  # ROCm builds call AMD's cards cuda too
        cause = "PyTorch finds no NVIDIA GPU" if torch.version.cuda else "this PyTorch was built without CUDA"
        raise SkerryError(f"The device {name} is not available: {cause}. Use --device cpu.")
    names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in ("cuda", *names):
        raise SkerryError(f"The device {name} is not available. This machine has {', '.join(names)} and cpu.")
    device = torch.device(names[torch.cuda.current_device()] if name == "cuda" else name)
    if torch.cuda.get_device_capability(device) < LEAST_CAPABILITY:
        raise SkerryError(
            f"The {torch.cuda.get_device_name(device)} is too old: the GPU kernels need compute capability 8.0 "
            "(RTX 30 series, A100) or later. Use --device cpu."
        )
    try:
        triton.runtime.driver.active.get_current_target()  # the first use builds Triton's launcher
    except (RuntimeError, CalledProcessError) as error:
        raise SkerryError(
            f"Triton cannot start ({error}). It needs a C compiler and Python's headers: install them, "
            "or use --device cpu."
        ) from None
    return device


def processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


class CompilationNotice:
    """Within it, says once that kernels are being compiled, if Triton's cache lacks any."""

    def __init__(self) -> None:
        self._given = False

    def __enter__(self) -> None:
        self._previous, triton.knobs.compilation.listener = triton.knobs.compilation.listener, self._compiled

    def __exit__(self, *_: object) -> None:
        triton.knobs.compilation.listener = self._previous

    def _compiled(self, *, cache_hit: bool, **_: object) -> None:
        if not (cache_hit or self._given):
            self._given = True
            note("Compiling GPU kernels for this model. It takes about half a minute, once.")
