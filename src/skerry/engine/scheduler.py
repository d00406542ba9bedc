"""Decides which tokens the next step computes, and in which pages. It sees ids, never tensors."""

from collections import deque
from math import ceil
from typing import Any

from skerry.cache.layout import PAGE_TOKENS, pages_for
from skerry.cache.pages import PagePool
from skerry.engine.prefixes import Prefixes
from skerry.engine.requests import Request
from skerry.errors import SkerryError
from skerry.executor import STEP_OUTPUTS, Chunk, Limits

PROMPT_TOKENS_BESIDE_STREAMS = 128  # in a step that someone's next token waits for
_MOST_CUTS = 4  # of a whole step's prompt tokens. Smaller pieces would read the experts too often

Step = list[tuple[Request[Any], Chunk]]


class Scheduler:
    """Older requests come first for pages. One that loses its pages waits, and resumes from what the tree still has.

    Where the model has recurrent state, a request first needs a slot, and it loses its slot and its pages together.

    Any thread may `add` or take a `census`; one at a time calls the rest.
    """

    def __init__(self, limits: Limits, prefixes: Prefixes) -> None:
        self._use(limits, prefixes)
        self.preemptions = 0
        self.interrupted = False  # set after any exception, so that the accounts are put right before their next use
        self._arrivals: deque[Request[Any]] = deque()
        self._requests: list[Request[Any]] = []  # oldest first

    @property
    def requests(self) -> int:
        return len(self._requests)

    def add(self, request: Request[Any]) -> None:
        self._arrivals.append(request)

    def schedule(self, depth: int = 1, in_flight: int = 0) -> Step:
        """`depth` is how many steps can run at once, of which `in_flight` are taken."""
        self.retire()
        self._admit()
        decoding, prompting = self._runnable(most=depth * STEP_OUTPUTS)
        tokens, answering = self._limits.step_tokens, decoding
        rows = min(self._limits.step_outputs, tokens)
        if depth > 1:  # the work is cut evenly, so that every stage has some
            free = depth - in_flight
            answering = decoding + [r for r in self._requests if r.awaited and r.cached == len(r.tokens)]
            rows = min(rows, ceil(len(answering) / depth), ceil(len(decoding) / free))
            tokens = max(ceil(sum(map(_remaining, prompting)) / free), ceil(tokens / _MOST_CUTS))
        step = [(request, _chunk(request, len(request.tokens))) for request in decoding[:rows]]
        if prompting:
            tokens = min(tokens, self._limits.step_tokens - len(step))
            if any(request.watched for request in answering):
                tokens = min(tokens, PROMPT_TOKENS_BESIDE_STREAMS)
            step += self._prompt_chunks(prompting, tokens, self._limits.step_outputs - len(step))
        return step

    def computed(self, request: Request[Any], end: int) -> None:
        request.cached, request.running = end, True
        if end > request.reached:
            request.reached = end
        if end // PAGE_TOKENS > len(request.path):
            self.prefixes.publish(request)

    def retire(self) -> None:
        if self.interrupted:
            self.prefixes.recover(self._requests)
            self.slots.free_all_except(request.slot for request in self._requests if request.slot is not None)
            self.interrupted = False
        for request in [request for request in self._requests if request.finished]:
            self.prefixes.retire(request)
            self._unseat(request)
            self._requests.remove(request)

    def restart(self, limits: Limits, prefixes: Prefixes) -> None:
        """The cache is lost, and so are the steps in flight. Requests compute what they need again."""
        prefixes.reused_tokens = self.prefixes.reused_tokens
        self._use(limits, prefixes)
        for request in self._requests:
            request.cached, request.awaited, request.running = 0, 0, False
            request.pages, request.path, request.slot, request.latest_snapshot = [], [], None, None

    def fail_all(self, error: SkerryError) -> None:
        """`restart` comes next."""
        self._admit()
        for request in self._requests:
            if not request.finished:
                request.fail(type(error)(*error.args))
        self._requests = []

    def census(self) -> tuple[int, int, int, int]:
        """Pages held and pages cached, then sequences running and sequences waiting."""
        live = [request for request in {*self._arrivals.copy(), *self._requests} if not request.finished]
        held = {page for request in live for page in request.pages}
        shared = {node for request in live for node in request.path}
        running = sum(request.running for request in live)
        cached = min(max(self.tree.size - len(shared), 0), self._limits.pages - len(held))
        return len(held), cached, running, len(live) - running

    def _use(self, limits: Limits, prefixes: Prefixes) -> None:
        if limits.pages < pages_for(limits.context):
            raise ValueError("the cache must hold one whole context")
        self.prefixes, self.tree, self.slots = prefixes, prefixes.tree, PagePool(limits.slots)
        self._limits, self._recurrent = limits, limits.slots > 0

    def _admit(self) -> None:
        """A request joins one queue before it leaves the other, so an interrupt can repeat it but not lose it."""
        while self._arrivals:
            request = self._arrivals[0]
            if not request.finished and request not in self._requests[-1:]:
                self._requests.append(request)
            self._arrivals.popleft()

    def _runnable(self, most: int) -> tuple[list[Request[Any]], list[Request[Any]]]:
        """Those with one token to compute and those with more, all with the pages that they need.

        Beyond the oldest `most`, no step could give them a token, so they take no pages and cost no time.
        """
        decoding: list[Request[Any]] = []
        prompting: list[Request[Any]] = []
        under_way: set[bytes | None] = set()
        short_of_pages = False  # then younger requests would only take pages to lose them again
        short_of_slots = False  # then younger ones would search for a slot in vain
        for request in self._requests:
            if len(decoding) + len(prompting) == most:
                break
            needs_slot = self._recurrent and request.slot is None
            if (needs_slot and short_of_slots) or (short_of_pages and not request.running) or _paused(request):
                continue
            if request.awaited and not (request.running and _remaining(request)):
                continue
            if needs_slot and not self._seat(request):
                short_of_slots = True
                continue
            work = None
            if request.cached < request.answered:
                work = self.prefixes.catch_up(request)
                if work and work in under_way:  # an older request is about to compute it for both
                    continue
            missing = pages_for(len(request.tokens)) - len(request.pages)
            if missing and (short_of_pages or not self._grow(request, missing)):
                short_of_pages = True
                continue
            under_way.add(work)
            (decoding if request.cached + 1 == len(request.tokens) else prompting).append(request)
        return decoding, prompting

    def _prompt_chunks(self, prompting: list[Request[Any]], tokens: int, outputs: int) -> Step:
        """Short prompts go first, so that a long one does not hold them up, but half is kept for the oldest."""
        step: Step = []
        reserved = min(_remaining(prompting[0]), ceil(tokens / 2))
        for request in sorted(prompting, key=_remaining):
            if request is prompting[0]:
                reserved = 0
            start = request.cached
            end = min(len(request.tokens), start + tokens - reserved, max(start, request.answered) + outputs)
            if end > start:
                chunk = _chunk(request, self.prefixes.chunk_end(request, end))
                step.append((request, chunk))
                tokens, outputs = tokens - len(chunk.tokens), outputs - chunk.outputs
        return step

    def _seat(self, request: Request[Any]) -> bool:
        """Find a slot, if need be that of a paused or a waiting request. Running ones will finish or pause."""
        if not self.slots.free:
            seated = [other for other in self._requests if other.slot is not None or other is request]
            younger = seated[seated.index(request) + 1 :]
            idle = [other for other in seated if _paused(other)] + [other for other in younger if not other.running]
            if not idle:
                return False
            self._preempt(min(idle, key=lambda other: other.cached))
        request.slot = self.slots.take(1)[0]
        return True

    def _grow(self, request: Request[Any], missing: int) -> bool:
        """Find pages, if need be those of paused requests and then of younger ones."""
        if missing > self.tree.available:
            younger = self._requests[self._requests.index(request) + 1 :]
            paused = [other for other in self._requests if _paused(other)]
            victims = dict.fromkeys(other for other in paused + younger[::-1] if other.pages)
            kept = set[int]().union(*(other.pages for other in self._requests if other not in victims))
            if missing > self._limits.pages - len(kept):
                return False
            for victim in victims:
                if missing <= self.tree.available:
                    break
                self._preempt(victim)
        request.pages = request.pages + self.tree.take(missing)
        return True

    def _preempt(self, request: Request[Any]) -> None:
        self.preemptions += request.running
        request.running = False
        self.prefixes.release(request)
        self._unseat(request)

    def _unseat(self, request: Request[Any]) -> None:
        slot, request.slot = request.slot, None
        if slot is not None:
            self.slots.give_back([slot])


def _chunk(request: Request[Any], end: int) -> Chunk:
    start = request.cached
    outputs = max(end - max(start, request.answered), 0)
    return Chunk(request.tokens[start:end], start, request.page_table, outputs, request.slot or 0)


def _paused(request: Request[Any]) -> bool:
    return len(request.results) >= request.lookahead


def _remaining(request: Request[Any]) -> int:
    return len(request.tokens) - request.cached
