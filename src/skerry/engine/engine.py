"""The step loop. It has no thread of its own: a caller that waits for a result runs steps, for everyone."""

import os
import threading
from collections.abc import Collection
from typing import Any, cast

from skerry.cache.folder import Folder
from skerry.engine.choosing import Chooser
from skerry.engine.prefixes import Prefixes
from skerry.engine.requests import Request
from skerry.engine.scheduler import Scheduler
from skerry.engine.speculation.cost import StepCost
from skerry.engine.speculation.drafter import Drafter
from skerry.engine.statistics import Statistics
from skerry.errors import SkerryError
from skerry.executor import CacheMemory, Executor, TakesDrafts

_LONGEST_WAIT = 0.5  # seconds; Ctrl-C in the stepper can lose its signal, and on Windows cannot end a wait


class Engine:
    """Safe to call from several threads, whose requests then share steps. It trusts ids and lengths to be valid."""

    def __init__(
        self, executor: Executor, memory: CacheMemory, folder: Folder | None = None, drafting: StepCost | None = None
    ) -> None:
        """`drafting` turns speculation on, for an executor that `TakesDrafts`."""
        self.limits = executor.limits
        self.scheduler = Scheduler(self.limits, Prefixes(self.limits, memory, folder))
        self.chooser = Chooser()
        self._drafter = Drafter(drafting) if drafting else None
        self._executor: Executor | None = executor
        self._unreleased: Executor | None = executor
        self._lock = threading.RLock()  # a signal handler may close the engine while its thread holds this
        self._step_ended = threading.Condition(self._lock)
        self._stepper: int | None = None  # the thread that is in a step
        self._process = os.getpid()
        self._steps = self._computed = 0

    @property
    def outage(self) -> str | None:
        """Why nothing can be computed just now."""
        return None

    def check_open(self) -> Executor:
        executor = self._executor
        if executor is None:
            raise SkerryError("This model is closed. Load it again to use it.")
        if self._process != os.getpid():
            raise SkerryError(
                "This process was forked after the model was loaded, and does not have its threads. "
                "Load the model in this process, or share it between threads."
            )
        return executor

    def submit(self, request: Request[Any]) -> None:
        """The caller must `cancel` the request if it stops reading early."""
        request.engine_id = id(self)
        self.scheduler.add(request)

    def wait(self, requests: Collection[Request[Any]]) -> None:
        """Return once one of `requests` has a result or is cancelled. At least one must have more to give."""
        while not self.advance(requests):
            pass

    def advance(self, requests: Collection[Request[Any]]) -> bool:
        """True if one of `requests` has a result or is cancelled. If not, run one step or wait out another thread's."""
        executor = self.check_open()
        for request in requests:
            if request.results or request.cancelled:
                return True
        me = threading.get_ident()
        if self._stepper == me:
            raise SkerryError("A constraint or a signal handler cannot run the model from within one of its steps.")
        try:
            with self._lock:
                if self._stepper is not None:
                    self._step_ended.wait(_LONGEST_WAIT)
                    return False
                self._stepper = me
            if self._executor:  # it may have been closed since the check
                self._step(executor)
            return False
        finally:
            if self._stepper == me:
                self._stepper = None  # before any call, since Ctrl-C comes only at calls and loops
                with self._lock:
                    self._step_ended.notify_all()
                if self._executor is None:
                    self.close()

    def statistics(self) -> Statistics:
        """Never waits, so during another thread's step the numbers may be a step apart."""
        scheduler = self.scheduler
        held, cached, running, waiting = scheduler.census()
        return Statistics(
            free_pages=self.limits.pages - held - cached,
            held_pages=held,
            cached_pages=cached,
            running=running,
            waiting=waiting,
            steps=self._steps,
            computed_tokens=self._computed,
            cached_tokens=scheduler.prefixes.reused_tokens,
            generated_tokens=self.chooser.generated,
            preemptions=scheduler.preemptions,
            drafted_tokens=self._drafter.drafted if self._drafter else 0,
            accepted_tokens=self._drafter.accepted if self._drafter else 0,
        )

    def close(self) -> None:
        """Waits for the step in progress, if any. Requests that are still open then fail."""
        self._executor = None
        if self._process != os.getpid():  # its threads, its files and whoever holds its locks are the parent's
            return
        if self._stepper == threading.get_ident():  # a signal handler; the step that it interrupted finishes the job
            return
        with self._lock:
            while self._stepper is not None:
                self._step_ended.wait(_LONGEST_WAIT)
            executor, self._unreleased = self._unreleased, None
            if executor:  # under the lock, so that no other `close` returns before this is done
                try:
                    self._retire()
                finally:
                    self.scheduler.tree.snapshots.clear()
                    executor.close()

    def _retire(self) -> None:
        self.scheduler.retire()  # the last snapshots reach the disk

    def _step(self, executor: Executor) -> None:
        try:
            step = self.scheduler.schedule()
            if not step:
                return
            if self._drafter:
                step = self._drafter.extend(step, self.limits)
            if self.limits.slots:
                for request, _ in step:
                    request.cached = 0  # a step that is cut short leaves recurrent state half updated
            logits = executor.run([chunk for _, chunk in step])
            self._steps += 1
            self.chooser.accept(step, logits, getattr(executor, "team", None))
            if self._drafter:
                step = self._drafter.settle(step, cast(TakesDrafts, executor))
            for request, chunk in step:
                self._computed += len(chunk.tokens)
                # Last, so that an interrupted chunk is computed again.
                self.scheduler.computed(request, chunk.start + len(chunk.tokens))
            if any(request.finished for request, _ in step):
                self.scheduler.retire()
        except BaseException:
            self.scheduler.interrupted = True
            raise
