"""A persistent team of threads that runs stages. Its members sleep when there is nothing to do."""

import threading
import weakref
from contextlib import AbstractContextManager, nullcontext, suppress

import numpy as np

from skerry.backends.cpu.kernels.scheduling import LINE_WORDS, WORKSPACE_BYTES, Board, Stage, follow, lead
from skerry.backends.cpu.vector import InstructionSet, Native, compile_kernel
from skerry.machine import clock_function, confined_to, reserve, thread_homes, yield_function

_DISMISSED = Board.names.index("dismissed")


class Team:
    """The calling thread leads, so a team of one starts no thread.

    Where there are several memory nodes, each member stays on its own: the leader, only while it leads.
    """

    def __init__(self, isa: InstructionSet, threads: int) -> None:
        self.threads, self.homes = threads, thread_homes(threads)
        lines = reserve((2 + threads) * LINE_WORDS * 8).view(np.int64).reshape(-1, LINE_WORDS)
        self._board = lines[0, : len(Board.names)]
        self._workspaces = reserve(threads * WORKSPACE_BYTES)
        self._board[:] = Board.pack(
            threads=threads,
            yield_function=yield_function(),
            clock_function=clock_function(),
            done=lines[1],
            cursors=lines[2],
            workspaces=self._workspaces,
        )
        self._board_address = self._board.ctypes.data
        self._lead = compile_kernel(isa, lead)
        self._followers = [
            _Follower(compile_kernel(isa, follow), self._board, index, self.at_home(index))
            for index in range(1, threads)
        ]
        self.close = weakref.finalize(self, _dismiss, self._followers, self._board)

    def run(self, stages: int, count: int) -> int:
        """Run `count` Stage records from the address `stages`, in one native call. If one halts, how many ran."""
        for follower in self._followers:
            if follower.asleep:
                follower.wake()
        with self.at_home(0):
            return self._lead(self._board_address, stages, count)

    def at_home(self, member: int) -> AbstractContextManager[None]:
        return confined_to(self.homes[member]) if self.homes else nullcontext()

    def run_kernel(self, kernel: Native, arguments: np.ndarray, items: int) -> None:
        one = np.ones(1, np.int64)
        stage = Stage.pack(kernel=kernel.address, arguments=arguments, count=one, items_per_count=items)
        self.run(stage.ctypes.data, 1)


class _Follower(threading.Thread):
    def __init__(self, follow: Native, board: np.ndarray, index: int, at_home: AbstractContextManager[None]) -> None:
        super().__init__(name=f"skerry-{index}", daemon=True)
        self._follow, self._board, self._index, self._at_home = follow, board, index, at_home
        self.asleep = True
        self._sleep = threading.Lock()  # Ctrl-C can leave an Event locked for good, since that is written in Python
        self._sleep.acquire()
        self.start()

    def wake(self) -> None:
        with suppress(RuntimeError):  # it has been woken already
            self._sleep.release()

    def run(self) -> None:
        with self._at_home:
            while not self._board[_DISMISSED]:
                self._sleep.acquire()
                self.asleep = False
                self._follow(self._board, self._index)
                self.asleep = True


def _dismiss(followers: list[_Follower], board: np.ndarray) -> None:
    """A leader that is still running, as one on a daemon thread may be at exit, carries on alone."""
    board[_DISMISSED] = 1
    for follower in followers:
        follower.wake()
    for follower in followers:
        if follower is not threading.current_thread():  # the garbage collector can run on any thread
            follower.join()
