"""Decides which tokens the next step computes, and in which pages. It sees ids, never tensors."""

from collections import deque
from typing import Any

from skerry.cache.layout import pages_for
from skerry.cache.pages import PagePool
from skerry.engine.requests import Request
from skerry.executor import Chunk, Limits

STEP_OUTPUTS = 128  # rows of logits in a step, which bounds the executor's largest buffer


class Scheduler:
    """Older requests come first for pages. One that loses its pages waits, and later computes its tokens again.

    Where the model has recurrent state, a request first needs a slot, and it loses its slot and its pages together.

    Any thread may `add`; one at a time calls the rest. A page leaves its old owner before it reaches the new one, so
    an interrupt can at worst mislay pages, and `recover` finds them.
    """

    def __init__(self, limits: Limits) -> None:
        if limits.pages < pages_for(limits.context):
            raise ValueError("the cache must hold one whole context")
        self.pool = PagePool(limits.pages)
        self.slots = PagePool(limits.slots)
        self._recurrent = limits.slots > 0
        self._step_tokens = limits.step_tokens
        self._arrivals: deque[Request[Any]] = deque()
        self._requests: list[Request[Any]] = []  # oldest first
        self._last_chat: Request[Any] | None = None  # finished, and kept for the next turn to start from

    def add(self, request: Request[Any]) -> None:
        self._arrivals.append(request)

    def schedule(self) -> list[tuple[Request[Any], Chunk]]:
        self._retire_and_admit()
        decoding: list[Request[Any]] = []
        prompting: list[Request[Any]] = []
        short_of_pages = False
        for request in self._requests:
            if _paused(request):
                continue
            if self._recurrent and request.slot is None and (short_of_pages or not self._seat(request)):
                continue
            missing = pages_for(len(request.tokens)) - len(request.pages)
            if missing and (short_of_pages or not self._grow(request, missing)):
                short_of_pages = True  # younger requests would only take pages to lose them again
                continue
            (decoding if request.cached + 1 == len(request.tokens) else prompting).append(request)

        step = []
        tokens_left, outputs_left = self._step_tokens, STEP_OUTPUTS
        for request in decoding + prompting:  # a long prompt must not hold up others' streams
            start = request.cached
            first_output = max(start, request.answered)
            end = min(len(request.tokens), start + tokens_left, first_output + outputs_left)
            if end > start:
                outputs = max(0, end - first_output)
                chunk = Chunk(request.tokens[start:end], start, request.pages, outputs, request.slot or 0)
                step.append((request, chunk))
                tokens_left, outputs_left = tokens_left - (end - start), outputs_left - outputs
        return step

    def census(self) -> tuple[int, int, int]:
        """Pages held, and sequences running and waiting."""
        live = [request for request in {*self._requests, *self._arrivals.copy()} if not request.finished]
        running = sum(bool(request.pages) for request in live)
        return sum(len(request.pages) for request in live), running, len(live) - running

    def recover(self) -> None:
        """Put the accounts right after an exception, wherever it struck."""
        holders = [*self._requests, self._last_chat] if self._last_chat else self._requests
        self.pool.free_all_except(page for request in holders for page in request.pages)
        self.slots.free_all_except(request.slot for request in holders if request.slot is not None)

    def _retire_and_admit(self) -> None:
        for request in [request for request in self._requests if request.finished]:
            if not (request.continues_chat and request.cached):
                self._release(request)
            elif request is not self._last_chat:
                self._forget_last_chat()
                self._last_chat = request
            self._requests.remove(request)
        while self._arrivals:
            request = self._arrivals[0]
            if not request.finished and request not in self._requests:
                self._requests.append(request)
                self._resume_last_chat(request)
            self._arrivals.popleft()

    def _resume_last_chat(self, request: Request[Any]) -> None:
        last = self._last_chat
        if last and request.continues_chat:
            most = min(last.cached, request.answered)
            shared = next((i for i in range(most) if last.tokens[i] != request.tokens[i]), most)
            if self._recurrent and shared < last.cached:  # a state cannot go back
                shared = 0
            kept = pages_for(shared)
            last.cached = 0
            last.pages, request.pages = last.pages[kept:], last.pages[:kept]
            last.slot, request.slot = None, last.slot
            request.cached = shared
            self._forget_last_chat()

    def _forget_last_chat(self) -> None:
        last, self._last_chat = self._last_chat, None
        if last:
            self._release(last)

    def _seat(self, request: Request[Any]) -> bool:
        """Find a slot, if need be that of a paused request. Running ones keep theirs, and will finish or pause."""
        if not self.slots.free:
            self._forget_last_chat()
        if not self.slots.free:
            paused = [other for other in self._requests if other.slot is not None and _paused(other)]
            if not paused:
                return False
            self._release(min(paused, key=lambda other: other.cached))
        request.slot = self.slots.take(1)[0]
        return True

    def _grow(self, request: Request[Any], missing: int) -> bool:
        """Find pages, if need be those of paused requests and then of younger ones."""
        if missing > self.pool.free:
            self._forget_last_chat()
        if missing > self.pool.free:
            younger = self._requests[self._requests.index(request) + 1 :]
            paused = [other for other in self._requests if _paused(other) and other is not request]
            victims = list(dict.fromkeys(paused + younger[::-1]))
            if missing > self.pool.free + sum(len(victim.pages) for victim in victims):
                return False
            for victim in victims:
                if missing > self.pool.free:
                    self._release(victim)
        request.pages = request.pages + self.pool.take(missing)
        return True

    def _release(self, request: Request[Any]) -> None:
        request.cached = 0
        pages, request.pages = request.pages, []
        slot, request.slot = request.slot, None
        self.pool.give_back(pages)
        if slot is not None:
            self.slots.give_back([slot])


def _paused(request: Request[Any]) -> bool:
    return len(request.results) >= request.lookahead
