"""What happens when a layer's experts are not all in memory."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from skerry.backends.cpu.descriptor import RowSet, counter
from skerry.backends.cpu.kernels.matmul import Group
from skerry.backends.cpu.packing import PackedWeights
from skerry.backends.cpu.pool.experts import StoredExperts, largest_expert
from skerry.backends.cpu.pool.kernels import ABSENT, COMING, READY, Admit, admit
from skerry.backends.cpu.pool.readers import Packer, Readers
from skerry.backends.cpu.pool.slots import Slots
from skerry.backends.cpu.program import Arguments, Buffer, Call, Guard
from skerry.backends.cpu.vector import compile_kernel
from skerry.checkpoints.open_files import OpenFiles
from skerry.layers.feedforward import RoutedExperts
from skerry.machine import free_memory
from skerry.ops import Feedforward

_EXPERT = Group.names.index("expert")
_LEAST_READERS = 8  # requests that a solid-state disk wants in flight
_READERS_SHARE = 3  # their buffers take at most a third of the pool


class ExpertPool:
    """`size` covers the packed experts and the readers' buffers. It counts as `least_pool_bytes` if it is less."""

    def __init__(self, layers: Sequence[RoutedExperts], weights: PackedWeights, size: int, threads: int) -> None:
        self._isa, self._layers = weights.isa, [StoredExperts(layer, weights) for layer in layers]
        self._numbers = {layer.experts: index for index, layer in enumerate(layers)}
        self._firsts = [0, *itertools.accumulate(layer.routing.experts for layer in layers)]
        each, largest = max(layer.reader_bytes for layer in self._layers), largest_expert(self._layers)
        count = min(max(threads, _LEAST_READERS), max((size - largest) // _READERS_SHARE // each, 1))
        sizes = np.concatenate([layer.sizes for layer in self._layers])
        self._own_bytes = max(size - count * each, largest)
        self.slots, self.experts_read = Slots(sizes, self._own_bytes), 0

        matrices = [packed for layer in self._layers for packed in layer.matrices]
        self._paths = dict.fromkeys(part.path for packed in matrices for part in packed.weight.parts)
        self._files, self._expert_bytes = OpenFiles(), int(sizes.sum())
        self._new_readers = partial(Readers, self._files, Packer(self._isa, matrices), self.slots.states, count, each)
        self._running: list[Readers] = []  # one, from the first step on
        self._unsettled = True
        self.close = weakref.finalize(self, _close, self._running, self._files, self.slots)
        self.close.atexit = False  # at exit a daemon thread may still be multiplying by these experts

    def open(self) -> None:
        """Once the rest of the model is loaded, and the pool has borrowed what it can."""
        # A page cache that cannot hold most of the experts only churns, and pushes out what other programs need.
        self.uses_page_cache = free_memory() - self.slots.capacity > self._expert_bytes // 2
        self._files.open(self._paths, self.uses_page_cache)

    def borrow(self, size: int) -> None:
        """From now on it has this much beyond its own size. What it had above that is given back at once."""
        self.settle()
        self._unsettled = True
        self.slots.capacity = self._own_bytes + size
        while not self.slots.shed():
            self._running[0].wait()
        self._unsettled = False

    def following(self, experts: Feedforward) -> RoutedExperts | None:
        index = self._numbers[experts] + 1
        return self._layers[index].layer if index < len(self._layers) else None

    def guard(self, experts: Feedforward, tokens: RowSet, choices: RowSet, guess: Buffer | None, covers: int) -> Guard:
        """For the calls that run these experts on the sorted `choices`. `guess` has the following layer's routes."""
        index, following = self._numbers[experts], self.following(experts)
        first, stop = self._firsts[index : index + 2]
        # On Granite 97% of the likeliest three quarters of the guesses come true, and 68% of the rest.
        trusted = -(-following.routing.active * 3 // 4) if following else 0
        arguments = Arguments(
            Admit,
            tokens=tokens.count,
            groups=choices.groups,
            group_count=choices.group_count,
            experts=stop - first,
            states=self.slots.states[first:],
            usage=self.slots.usage[first:],
            guesses=guess or 0,
            trusted=trusted,
            next_states=self.slots.states[stop:],
        )
        call = Call(compile_kernel(self._isa, admit), arguments, counter(1))
        return Guard(call, covers, partial(self._run_in_waves, index, choices, guess, trusted))

    def settle(self) -> None:
        """After Ctrl-C or a failed read, this starts afresh from the experts that are whole."""
        if self._unsettled:
            _stop(self._running)
            self.slots.keep_only_ready()
            self._running.append(self._new_readers())
            self._running[0].start()
            self._unsettled = False

    def _run_in_waves(
        self, index: int, choices: RowSet, guess: Buffer | None, trusted: int, run: Callable[[], None]
    ) -> None:
        """Each wave runs the experts that are there, while the readers fetch more. No row depends on its wave."""
        self._unsettled = True
        self._running[0].check()
        groups = choices.groups[: choices.group_count[0]].copy()
        owners = groups[:, _EXPERT] + self._firsts[index]
        left: list[int] = list(dict.fromkeys(owners.tolist()))
        guessed: list[int] = []
        if guess:
            guessed = list(dict.fromkeys((guess.array(trusted).T.ravel() + self._firsts[index + 1]).tolist()))
        while left:
            # Guesses wait until all of this layer is on its way, and then push out none of each other.
            if self._order(index, left, left) and guessed:
                self._order(index + 1, guessed, left + guessed)
            wave = self._ready_among(left)
            own = groups[[owner in wave for owner in owners.tolist()]]
            choices.groups[: len(own)], choices.group_count[0] = own, len(own)
            if wave:
                run()
            left = [expert for expert in left if expert not in wave]
        choices.groups[: len(groups)], choices.group_count[0] = groups, len(groups)
        self._unsettled = False

    def _order(self, index: int, experts: list[int], keep: list[int]) -> bool:
        """Whether there was room for all that are absent."""
        absent = [expert for expert in experts if self.slots.states[expert] == ABSENT]
        claimed = self.slots.claim(absent, keep)
        for expert, memory in claimed.items():
            pieces = self._layers[index].place(expert - self._firsts[index], memory.ctypes.data)
            self._running[0].order(expert, memory, list(pieces))
        self.experts_read += len(claimed)
        return len(claimed) == len(absent)

    def _ready_among(self, experts: list[int]) -> set[int]:
        """If none is, this waits for half of those on their way, so that waves are few and the disk has work."""
        states = self.slots.states
        if not (states[experts] == READY).any():
            coming = [expert for expert in experts if states[expert] != ABSENT]
            # With none, wrong guesses hold the room until they arrive.
            for expert in coming[: -(-len(coming) // 2)] or np.flatnonzero(states == COMING)[:1].tolist():
                while states[expert] != READY:
                    self._running[0].wait()
        return {expert for expert in experts if states[expert] == READY}


def _stop(running: list[Readers]) -> None:
    for readers in running:
        readers.stop()
    running.clear()


def _close(running: list[Readers], files: OpenFiles, slots: Slots) -> None:
    _stop(running)
    files.close()
    slots.clear()
