"""The step loop. It has no thread of its own: a caller that waits for a result runs steps, for everyone."""

import threading
from collections.abc import Collection
from typing import Any

from skerry.engine.requests import Request
from skerry.engine.scheduler import Scheduler
from skerry.errors import SkerryError
from skerry.executor import Executor


class Engine:
    """Safe to call from several threads, whose requests then share steps. It trusts ids and lengths to be valid."""

    def __init__(self, executor: Executor) -> None:
        self.limits = executor.limits
        self.scheduler = Scheduler(executor.limits)
        self._executor: Executor | None = executor
        self._lock = threading.Lock()
        self._step_ended = threading.Condition(self._lock)
        self._stepper: int | None = None  # the thread that is in a step

    def check_open(self) -> Executor:
        executor = self._executor
        if executor is None:
            raise SkerryError("This model is closed. Load it again to use it.")
        return executor

    def submit(self, request: Request[Any]) -> None:
        """The caller must `cancel` the request if it stops reading early."""
        self.scheduler.add(request)

    def wait(self, requests: Collection[Request[Any]]) -> None:
        """Return once one of `requests` has a result. At least one must have more to give."""
        me = threading.get_ident()
        while True:
            executor = self.check_open()
            for request in requests:
                if request.results:
                    return
            try:
                with self._lock:
                    if self._stepper not in (None, me):
                        self._step_ended.wait()
                        continue
                    self._stepper = me
                if self._executor:  # it may have been closed since the check
                    self._step(executor)
            finally:
                if self._stepper == me:
                    with self._lock:
                        self._stepper = None
                        self._step_ended.notify_all()

    def close(self) -> None:
        """Waits for the step in progress, if any. Requests that are still open then fail."""
        with self._lock:
            executor, self._executor = self._executor, None
            while self._stepper not in (None, threading.get_ident()):
                self._step_ended.wait()
        if executor:
            executor.close()

    def _step(self, executor: Executor) -> None:
        try:
            step = self.scheduler.schedule()
            if not step:
                return
            logits = executor.run([chunk for _, chunk in step])
            row = 0
            for request, chunk in step:
                if chunk.outputs:
                    try:
                        request.accept(logits[row : row + chunk.outputs])
                    except SkerryError as error:
                        request.fail(error)
                    row += chunk.outputs
                request.cached += len(chunk.tokens)  # last, so an interrupted chunk is simply computed again
        except BaseException:
            self.scheduler.recover()
            raise
