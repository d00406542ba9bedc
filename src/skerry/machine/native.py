"""The system's own native code: functions that kernels call, and drivers."""

import ctypes
import sys
from pathlib import Path

_NVIDIA_DRIVER_FILES = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1")


def yield_function() -> int:
    """The address of the native function that hands the processor to another thread."""
    return _address("kernel32", "SwitchToThread") if sys.platform == "win32" else _address(None, "sched_yield")


def clock_function() -> int:
    """The address of C's `timespec_get`, which Windows exports under another name."""
    return _address("ucrtbase", "_timespec64_get") if sys.platform == "win32" else _address(None, "timespec_get")


def _address(library: str | None, function: str) -> int:
    return ctypes.cast(ctypes.CDLL(library)[function], ctypes.c_void_p).value or 0


def has_nvidia_driver() -> bool:
    """On Linux or in WSL, which are where Triton runs."""
    return any(Path(file).exists() for file in _NVIDIA_DRIVER_FILES)
