"""Threads that read pieces of experts and pack them. There are more than cores, since they mostly wait for the disk."""

import ctypes
import threading
from collections.abc import Sequence
from queue import SimpleQueue

import numpy as np

from skerry.backends.cpu.kernels.repack import repack
from skerry.backends.cpu.kernels.tiles import Strip
from skerry.backends.cpu.packing import Packed, RepackJobs
from skerry.backends.cpu.pool.experts import Piece
from skerry.backends.cpu.pool.kernels import READY, repack_panels
from skerry.backends.cpu.vector import InstructionSet, compile_kernel
from skerry.checkpoints.checkpoint import reading_with
from skerry.checkpoints.open_files import OpenFiles, ReadBuffer
from skerry.formats import FloatFormat


class Packer:
    """Compiles every kernel at load, so that no step waits for one."""

    def __init__(self, isa: InstructionSet, matrices: Sequence[Packed]) -> None:
        self._all_panels = compile_kernel(isa, repack_panels)
        self._kernels = {
            packed.weight: [compile_kernel(isa, repack, shape.layout).address for shape in packed.shapes]
            for packed in matrices
        }

    def pack(self, piece: Piece) -> None:
        packed, stored = piece.packed, piece.part.rows(piece.first, piece.stop)
        shape, panels = packed.shapes[piece.place], -(-len(stored) // packed.panel_rows)
        if isinstance(shape.layout, Strip | FloatFormat):  # their kernels count on zeros, and another expert was here
            ctypes.memset(piece.target, 0, panels * shape.size)
        jobs = RepackJobs(piece.part, shape)
        self._all_panels(self._kernels[packed.weight][piece.place], jobs.job(stored, piece.target), panels)


class _Order:
    """One expert on its way."""

    def __init__(self, expert: int, memory: np.ndarray, pieces: int) -> None:
        self.expert, self.memory = expert, memory  # held, so that it outlives any thread that writes to it
        self.unfinished = list(range(pieces))  # `pop` is atomic, and gives the last thread 0


class Readers:
    """The caller's side uses only `SimpleQueue`, which Ctrl-C cannot leave locked."""

    def __init__(self, files: OpenFiles, packer: Packer, states: np.ndarray, count: int, buffer_bytes: int) -> None:
        self._packer, self._states, self._stopping = packer, states, False
        self._work: SimpleQueue[tuple[_Order, Piece] | None] = SimpleQueue()
        self._news: SimpleQueue[Exception | None] = SimpleQueue()
        self._threads = [
            threading.Thread(
                target=self._serve, args=(ReadBuffer(files, buffer_bytes),), name=f"skerry-reader-{index}", daemon=True
            )
            for index in range(count)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def order(self, expert: int, memory: np.ndarray, pieces: Sequence[Piece]) -> None:
        """The expert's state becomes READY once all its pieces are packed."""
        order = _Order(expert, memory, len(pieces))
        for piece in pieces:
            self._work.put((order, piece))

    def check(self) -> None:
        """Raises what a reader has met."""
        while not self._news.empty():
            self.wait()

    def wait(self) -> None:
        """Until one more expert is ready."""
        if error := self._news.get():
            raise error

    def stop(self) -> None:
        """Drops the work that has not begun."""
        self._stopping = True
        for _ in self._threads:
            self._work.put(None)
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():  # any thread may collect garbage
                thread.join()

    def _serve(self, buffer: ReadBuffer) -> None:
        with reading_with(buffer.read):
            while self._serve_one():
                buffer.clear()

    def _serve_one(self) -> bool:
        work = self._work.get()
        if work is None or self._stopping:
            return False
        order, piece = work
        try:
            self._packer.pack(piece)
        except Exception as error:
            self._news.put(error)
        else:
            if order.unfinished.pop() == 0:
                self._states[order.expert] = READY
                self._news.put(None)
        return True
