"""The system's own native code: functions that kernels call, and drivers."""

import ctypes
import sys
from pathlib import Path

_NVIDIA_DRIVER_FILES = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1")


def yield_function() -> int:
    """The address of the native function that hands the processor to another thread."""
    library, name = ("kernel32", "SwitchToThread") if sys.platform == "win32" else (None, "sched_yield")
    return ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value or 0


def clock_function() -> int:
    """The address of C's `timespec_get`."""
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    return ctypes.cast(library["timespec_get"], ctypes.c_void_p).value or 0


def has_nvidia_driver() -> bool:
    """On Linux or in WSL, which are where Triton runs."""
    return any(Path(file).exists() for file in _NVIDIA_DRIVER_FILES)
