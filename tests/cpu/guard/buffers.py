"""Gives a guarded buffer of its own to each thing that normally shares one, or that does not come from NumPy."""

import ctypes
import functools
import sys
import types
from pathlib import Path

import numpy as np
from llvmlite import ir

from skerry.backends.cpu import executor, feedforwards, program
from skerry.backends.cpu.kernels.scheduling import Stage, Workspace
from skerry.backends.cpu.packing import PackedWeights
from skerry.backends.cpu.paged_cache import PagedCache
from skerry.backends.cpu.recording.recurrent import RecurrentRecorder
from skerry.backends.cpu.team import Team
from skerry.backends.cpu.vector import Kernel, Native, Pointer, compiler, i64
from skerry.checkpoints.checkpoint import StoredTensor
from skerry.executor import PageTable
from skerry.machine import reserve
from tests.cpu.guard.allocator import allocate, free, guarded_rows, row_stride


def separate(patch):
    def wrap(owner, name, wrapper):
        original = getattr(owner, name)
        patch.setattr(owner, name, lambda *arguments: wrapper(original, *arguments))

    for name, module in list(sys.modules.items()):
        if name.startswith(executor.__package__) and getattr(module, "reserve", None) is reserve:
            patch.setattr(module, "reserve", lambda size, huge_pages=False: np.zeros(size, np.uint8))

    wrap(StoredTensor, "read", lambda read, tensor: read(tensor).copy())
    wrap(PackedWeights, "_fill", _fill_each_matrix_apart)
    wrap(PagedCache, "slots", _pages_of_one_layer)
    wrap(RecurrentRecorder, "_reserve", _slots_apart)
    patch.setattr(PageTable, "int32", property(_page_numbers))

    patch.setattr(program.Buffer, "stride", property(lambda buffer: row_stride(buffer.row_bytes)))
    patch.setattr(program.Buffer, "keep", _keep_rows_apart)
    for module in (program, feedforwards):
        wrap(module, "lay_out", _share_no_buffer)

    patch.setattr(compiler, "Kernel", _GuardedKernel)
    patch.setattr(compiler, "_SHARED_SOURCES", (*compiler._SHARED_SOURCES, Path(__file__).parent))  # other cache keys
    patch.setattr(Workspace, "take", lambda space, element, count: space._start.k.guarded(element, count))

    names = {}
    wrap(Native, "__init__", functools.partial(_note_name, names))
    wrap(Team, "run", functools.partial(_run_under_their_names, names))


def _fill_each_matrix_apart(fill, weights, packed, team):
    whole, starts = np.zeros(packed.nbytes, np.uint8), np.cumsum(packed.sizes) - packed.sizes
    packed.matrices[:] = whole.ctypes.data + starts
    fill(weights, packed, team)
    apart = [matrix.copy() for matrix in np.split(whole, starts[1:])]
    packed.matrices[:] = [matrix.ctypes.data for matrix in apart]
    vars(weights).setdefault("guarded", []).append(apart)


def _pages_of_one_layer(slots, pages, layer):
    shared, own, size = slots(pages, layer), vars(pages).setdefault("guarded", {}), layer.page_bytes
    if layer not in own:
        own[layer] = guarded_rows(len(pages._memory) // shared["page_bytes"], size)
    return shared | {"cache": own[layer], "page_bytes": row_stride(size)}


def _slots_apart(reserve_state, recorder, state):
    shared, count, size = reserve_state(recorder, state), len(recorder.states[-1]), state.bytes_per_sequence
    states = guarded_rows(count, size)
    recorder.states[-1] = states.reshape(count, row_stride(size))[:, :size]
    return shared | {"states": states, "slot_bytes": row_stride(size)}


def _page_numbers(table):
    numbers = vars(table).setdefault("guarded", np.array(table, np.int32))
    return types.SimpleNamespace(buffer_info=lambda: (numbers.ctypes.data, len(numbers)))


def _keep_rows_apart(buffer):
    buffer.memory, buffer.kept = guarded_rows(buffer.rows.capacity, buffer.row_bytes), True


def _share_no_buffer(lay_out, calls):
    for call in calls:
        for buffer in call.buffers():
            if not buffer.kept:
                buffer.keep()
    return lay_out(calls)


class _GuardedKernel(Kernel):
    """Allocates its scratch space on entry, and frees it wherever it returns."""

    def __init__(self, isa):
        super().__init__(isa)
        self._allocated = []

    def scratch(self, element, count):
        return super().scratch(element, count) if count == 1 else self.guarded(element, count)

    def guarded(self, element, count):
        body, self.builder = self.builder, self._entry
        self._allocated.append(allocate(self, self.constant(i64, element.size * count)))
        self.builder = body
        return Pointer.at(self._allocated[-1], element)

    def finish(self):
        self.give()
        last = self.builder.block
        for block in self._function.blocks:
            if isinstance(block.terminator, ir.Ret):
                self.builder.position_before(block.terminator)
                for start in self._allocated:
                    free(self, start)
        self.builder.position_at_end(last)
        return super().finish()


def _note_name(names, initialize, kernel, *arguments):
    initialize(kernel, *arguments)
    names[kernel.address] = kernel.name


def _run_under_their_names(names, run, team, stages, count):
    """Each stage gets a Python frame that is named after its kernel, for the stack that a fault prints."""

    def one_stage(address):
        return run(team, address, 1)

    for index in range(count):
        address = stages + 8 * len(Stage.names) * index
        name = names[ctypes.c_int64.from_address(address + 8 * Stage.names.index("kernel")).value]
        one_stage.__code__ = one_stage.__code__.replace(co_name=f"kernel {name}")
        if one_stage(address):
            return index + 1
    return 0
