"""What this process may use of the machine. Every call that only some operating systems have is in this package."""

from skerry.machine.files import (
    DIRECT_ALIGNMENT,
    bypass_page_cache,
    make_private_folder,
    read_ahead,
    read_at,
    stdin_has_unread_bytes,
    write_behind,
)
from skerry.machine.memory import drop_code_pages, free_memory, memory_limit, reserve
from skerry.machine.native import clock_function, has_nvidia_driver, yield_function
from skerry.machine.processors import (
    confined_to,
    default_threads,
    has_arm_dot_products,
    lock_that_survives_forks,
    thread_homes,
)

__all__ = [
    "DIRECT_ALIGNMENT",
    "bypass_page_cache",
    "clock_function",
    "confined_to",
    "default_threads",
    "drop_code_pages",
    "free_memory",
    "has_arm_dot_products",
    "has_nvidia_driver",
    "lock_that_survives_forks",
    "make_private_folder",
    "memory_limit",
    "read_ahead",
    "read_at",
    "reserve",
    "stdin_has_unread_bytes",
    "thread_homes",
    "write_behind",
    "yield_function",
]
