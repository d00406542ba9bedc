"""This machine's two limits: how fast it reads memory, which bounds decoding, and multiplies, which bounds prompts."""

import time
from dataclasses import dataclass

from skerry.backends.cpu.team import Team
from skerry.backends.cpu.vector import (
    Kernel,
    Native,
    Record,
    address,
    best_instruction_set,
    compile_kernel,
    f32,
    fma,
    i16,
    i32,
)
from skerry.machine import reserve

_ITEM_BYTES = 4 << 20
_TRIES = 7
_ITEM_ROUNDS = 1 << 18
_CHAINS = 12  # enough independent sums to hide the instruction's latency


@dataclass(frozen=True)
class Ceilings:
    memory_bytes_per_second: float
    multiply_adds_per_second: float  # of bytes
    float_multiply_adds_per_second: float


class _Probe(Record):
    data = address(i32)


def _read(k: Kernel, streams: int) -> None:
    data, line = _Probe(k.pointer()).data + k.integer() * (_ITEM_BYTES // 4), 16
    share, total = _ITEM_BYTES // 4 // streams, k.variable(i32[line])
    with k.loop(0, share, line) as offset:
        for stream in range(streams):
            (data + offset + (stream * share + 1024)).prefetch()
            total.value ^= (data + offset + stream * share).load(line)
    k.give(total.value.sum())


def _touch(k: Kernel) -> None:
    """The thread that will read a page writes it first, which puts it on that thread's memory node."""
    data = _Probe(k.pointer()).data + k.integer() * (_ITEM_BYTES // 4)
    with k.loop(0, _ITEM_BYTES // 4, 16) as offset:
        (data + offset).store(k.constant(i32[16], 0x01010101))


def _multiply(k: Kernel) -> None:
    data, isa = _Probe(k.pointer()).data, k.isa
    lane = i16[2 * isa.lanes] if isa.byte_products == "pairs" else i32[isa.lanes]
    weights, totals = data.load(isa.lanes), [k.variable(lane, chain) for chain in range(_CHAINS)]
    with k.loop(_ITEM_ROUNDS) as round:
        for chain, total in enumerate(totals):  # each its own operand, or LLVM would multiply once for all
            total.value = isa.dot_bytes(total.value, weights, (data + (round & 16) + chain * 16).load(isa.lanes))
    k.give(sum((total.value for total in totals[1:]), totals[0].value).sum())


def _multiply_floats(k: Kernel) -> None:
    factor = _Probe(k.pointer()).data.load(k.isa.lanes).to(f32) * 1e-9
    totals = [k.variable(factor.type, chain) for chain in range(_CHAINS)]
    with k.loop(_ITEM_ROUNDS):
        for total in totals:
            total.value = fma(factor, factor, total.value)
    k.give(sum((total.value for total in totals[1:]), totals[0].value).sum().view(i32))


class MemoryProbe:
    """Reads far more than any cache holds, in a few hundredths of a second, so that it can run beside each timing."""

    def __init__(self, threads: int) -> None:
        isa = best_instruction_set()
        self.team = Team(isa, threads)
        self.data = reserve(max(1 << 30, threads * 8 * _ITEM_BYTES), huge_pages=True)
        self._kernels = [compile_kernel(isa, _read, streams) for streams in (1, 2, 4, 8)]
        self.team.run_kernel(compile_kernel(isa, _touch), _Probe.pack(data=self.data), len(self.data) // _ITEM_BYTES)

    def bytes_per_second(self, tries: int = 1) -> float:
        items = len(self.data) // _ITEM_BYTES
        return max(self.items_per_second(kernel, items, tries) for kernel in self._kernels) * _ITEM_BYTES

    def items_per_second(self, kernel: Native, items: int, tries: int) -> float:
        seconds = []
        for _ in range(tries):
            start = time.perf_counter()
            self.team.run_kernel(kernel, _Probe.pack(data=self.data), items)
            seconds.append(time.perf_counter() - start)
        return items / min(seconds)


def measure_ceilings(threads: int) -> Ceilings:
    """The best of several tries, over about two seconds."""
    isa, probe = best_instruction_set(), MemoryProbe(threads)
    reads = probe.bytes_per_second(_TRIES)
    on_bytes, on_floats = (
        probe.items_per_second(compile_kernel(isa, kernel), 64 * threads, _TRIES) * _ITEM_ROUNDS * _CHAINS * isa.lanes
        for kernel in (_multiply, _multiply_floats)
    )
    probe.team.close()
    return Ceilings(reads, 4 * on_bytes, on_floats)
