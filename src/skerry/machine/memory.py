"""How much memory the process may use, and taking it."""

import contextlib
import ctypes
import mmap
import os
import sys
from pathlib import Path

import numpy as np

from skerry.errors import SkerryError
from skerry.machine.linux import control_groups, words_in

_HUGE_PAGE = 2 << 20
_LINUX_MAP_NORESERVE = 0x4000  # Python names it only from 3.13


def _memory_limits(group: Path) -> list[int]:
    """Past `memory.high` a process is not killed, but slowed to a crawl."""
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    return [int(word) for name in names for word in words_in(group / name) if word.isdigit()]


def _total_and_free(root: Path) -> tuple[int, int]:
    """Of the whole machine's RAM."""
    if sys.platform == "win32":
        # Windows promises no more than RAM and the page file hold, and counts what `reserve` gives as promised.
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own size
        ctypes.CDLL("kernel32").GlobalMemoryStatusEx(status)
        _, total, unused, _, unpromised, *_ = status
        return total, min(unused, unpromised)
    words = words_in(root / "proc/meminfo")
    if "MemAvailable:" in words:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return total, int(words[words.index("MemAvailable:") + 1]) << 10
    import psutil  # slow to import

    memory = psutil.virtual_memory()
    return memory.total, memory.available


def memory_limit(root: Path = Path("/")) -> int:
    """Bytes of RAM that the process may use: the machine's, or a container's limit."""
    total, _ = _total_and_free(root)
    return min([total, *(limit for group in control_groups(root, "memory") for limit in _memory_limits(group))])


def free_memory(root: Path = Path("/")) -> int:
    """Bytes of RAM that the process could still take without swapping. Cached files count as free."""
    free = [_total_and_free(root)[1]]
    for group in control_groups(root, "memory"):
        used = words_in(group / "memory.current") + words_in(group / "memory.usage_in_bytes")
        words = words_in(group / "memory.stat")
        counts = dict(zip(words[::2], words[1::2], strict=False))
        cached = sum(int(counts.get(f"total_{name}", counts.get(name, 0))) for name in ("active_file", "inactive_file"))
        free += [limit - max(sum(map(int, used)) - cached, 0) for limit in _memory_limits(group)]
    return max(min(free + _free_address_space(root)), 0)


def _free_address_space(root: Path) -> list[int]:
    """Under `ulimit -v`. Half is left for the compiler, thread stacks and mapped files, which take little memory."""
    limits, status = words_in(root / "proc/self/limits"), words_in(root / "proc/self/status")
    if "space" not in limits or "VmSize:" not in status or not (limit := limits[limits.index("space") + 1]).isdigit():
        return []
    return [(int(limit) - (int(status[status.index("VmSize:") + 1]) << 10)) // 2]


def reserve(size: int, huge_pages: bool = False) -> np.ndarray:
    """Zeroed, page-aligned bytes that cost no memory until they are touched."""
    slack = _HUGE_PAGE if huge_pages else mmap.PAGESIZE
    try:
        if sys.platform == "win32":
            memory = mmap.mmap(-1, size + slack)
        else:
            lazy = _LINUX_MAP_NORESERVE if sys.platform == "linux" else 0
            memory = mmap.mmap(-1, size + slack, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | lazy)
    except (OSError, OverflowError) as error:
        raise SkerryError(
            f"Cannot reserve {size / 2**30:.1f} GiB of memory ({error}). Try a smaller --context."
        ) from None
    if sys.platform == "linux" and Path("/sys/kernel/mm/transparent_hugepage").exists():
        memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    whole = np.frombuffer(memory, np.uint8)
    start = -whole.ctypes.data % slack
    return whole[start : start + size]


def drop_code_pages(library: str) -> None:
    """Takes a loaded library's machine code out of the resident set, on Linux. What runs again is mapped again."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # it only saves memory
            for line in Path("/proc/self/maps").read_bytes().splitlines():
                span, access, *_ = line.split()
                if access == b"r-xp" and library.encode() in line:
                    start, stop = (int(end, 16) for end in span.split(b"-"))
                    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
