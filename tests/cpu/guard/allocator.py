"""Memory between two inaccessible pages, for NumPy and for kernels. It is native, so that any thread can call it.

An allocation is a page that holds its size, a guard, its own pages, and a guard.
"""

import ctypes
import mmap
import os
import sys
import threading

import numpy as np

from skerry.backends.cpu.vector import INSTRUCTION_SETS, Pointer, compile_kernel, i64, minimum, u8, where

AT_THE_END = "SKERRY_TEST_GUARD_AFTER"  # if this variable is set, a buffer ends on its second guard
_PAGE = mmap.PAGESIZE
_LAZY = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
_FIXED = 0x10
_MOST_SPOILT = 1 << 18  # bytes
_GUARDED_ROWS = 48  # each takes two mappings
_SET_HANDLER = 304  # the place of PyDataMem_SetHandler in NumPy's C API


def _libc(k, name, *arguments):
    return k.intrinsic(name, i64, *(k.constant(i64, each) if isinstance(each, int) else each for each in arguments))


def _in_pages(size):
    return size + (_PAGE - 1) & -_PAGE


def allocate_zeros(k, size):
    """Gives the address. There is no branch in it, so it can go anywhere in a kernel."""
    body, access = _in_pages(size), mmap.PROT_READ | mmap.PROT_WRITE
    # Guards that were never writable merge with freed memory, and a process may have only so many mappings.
    header = _libc(k, "mmap", 0, body + 3 * _PAGE, 0, _LAZY, -1, 0)
    for start, length in ((header, _PAGE), (header + 2 * _PAGE, body)):
        _libc(k, "mprotect", start, length, access)
    Pointer.at(header, i64).store(size)
    at_the_end = _libc(k, "getenv", k.table(u8, list(AT_THE_END.encode() + b"\0")).address).differs(0)
    return header + 2 * _PAGE + where(at_the_end, body - size, 0)


def allocate(k, size):
    start = allocate_zeros(k, size)
    _libc(k, "memset", start, 0xFF, minimum(size, _MOST_SPOILT))
    return start


def _header(start):
    return Pointer.at((start & -_PAGE) - 2 * _PAGE, i64)


def free(k, start):
    """The addresses are never used again."""
    header = _header(start)
    _libc(k, "mmap", header.address, _in_pages(header[0]) + 3 * _PAGE, 0, _LAZY | _FIXED, -1, 0)


def _malloc(k):
    _, size = k.integer(), k.integer()
    k.give(allocate(k, size))


def _calloc(k):
    _, count, size = k.integer(), k.integer(), k.integer()
    k.give(allocate_zeros(k, count * size))


def _realloc(k):
    _, old, size = k.integer(), k.integer(), k.integer()
    new = allocate(k, size)
    with k.when(old.differs(0)):
        _libc(k, "memcpy", new, old, minimum(size, _header(old)[0]))
        free(k, old)
    k.give(new)


def _free(k):
    _, start = k.integer(), k.integer()
    with k.when(start.differs(0)):
        free(k, start)


class _Handler(ctypes.Structure):
    """NumPy's PyDataMem_Handler."""

    _fields_ = (("name", ctypes.c_char * 127), ("version", ctypes.c_uint8), ("allocator", ctypes.c_void_p * 5))


def serve_numpy():
    """From now on every array that this thread or a new one makes is guarded."""
    python, address, text, object = ctypes.pythonapi, ctypes.c_void_p, ctypes.c_char_p, ctypes.py_object
    kernels = [compile_kernel(INSTRUCTION_SETS["portable"], each) for each in (_malloc, _calloc, _realloc, _free)]
    handler, name = _Handler(b"guarded", 1, (None, *(kernel.address for kernel in kernels))), b"mem_handler"
    python.Py_IncRef(object((handler, name, kernels)))  # arrays outlive this module
    new_capsule = ctypes.PYFUNCTYPE(object, address, text, address)(("PyCapsule_New", python))
    contents = ctypes.PYFUNCTYPE(ctypes.POINTER(address), object, text)(("PyCapsule_GetPointer", python))
    set_handler = ctypes.PYFUNCTYPE(object, object)(contents(np._core._multiarray_umath._ARRAY_API, None)[_SET_HANDLER])
    capsule = new_capsule(ctypes.addressof(handler), name, None)
    set_handler(capsule)
    threading.setprofile(lambda *_: (sys.setprofile(None), set_handler(capsule)))


def row_stride(size):
    return _in_pages(size) + _PAGE


def guarded_rows(count, size):
    """Flat bytes for rows that lie `row_stride` apart. The first few and the last each have a guard of their own."""
    stride, whole = row_stride(size), np.zeros(count * row_stride(size) + _PAGE, np.uint8)
    start, protect = -size % _PAGE if AT_THE_END in os.environ else 0, ctypes.CDLL(None).mprotect
    guards = [count * stride]
    for row in {*range(min(count, _GUARDED_ROWS)), *range(count)[-1:]}:
        whole[start + row * stride :][:size] = 0xFF
        guards.append((row + 1) * stride - _PAGE)
    for guard in guards:
        if protect(ctypes.c_void_p(whole.ctypes.data + guard), ctypes.c_size_t(_PAGE), 0):
            raise MemoryError("too many guards; see vm.max_map_count")
    return whole[start : start + count * stride]
