"""Lets requests start from what others have computed, and keeps what they compute for those to come."""

import time
from collections.abc import Sequence
from typing import Any

from skerry.cache.folder import Folder
from skerry.cache.layout import PAGE_TOKENS
from skerry.cache.tree import Node, PrefixTree
from skerry.engine.requests import Request
from skerry.executor import CacheMemory, Limits

SNAPSHOT_INTERVAL = 2048
_REWRITTEN_TOKENS = 16  # that open the assistant's turn, which a template may spell otherwise once the turn is past
_STATE = b"state"  # after a page's name, names its snapshot


class Prefixes:
    """Only whole pages are shared, and nothing writes to them, so a prompt's last page is always computed.

    Recurrent state can only start from a snapshot at a page's end. One is left at each landmark: before the end of
    a prompt, where a prompt left the tree, and at intervals. One more follows each sequence as it grows.
    """

    def __init__(self, limits: Limits, memory: CacheMemory, folder: Folder | None) -> None:
        self.tree = PrefixTree(limits.pages, limits.snapshots)
        self.reused_tokens = 0
        self._limits, self._memory, self._folder = limits, memory, folder
        self._recurrent = limits.slots > 0

    def catch_up(self, request: Request[Any]) -> bytes | None:
        """Skip what the tree has. Returns a name for the work that comes next, if others could share it."""
        if not self._shares(request):
            return None
        if not request.path:
            request.used_ns = time.time_ns()
        found, missing = self._follow(request)
        start = len(found)
        if self._recurrent:
            start = self._restore_state(request, found)
            if start < len(found):
                request.landmarks.add(found[-1].end)
                missing = found[-1].name + _STATE
        if start:
            self._adopt(request, found[:start])
            self._skip_to(request, found[start - 1].end)
        self.tree.release(found[start:])
        return missing

    def chunk_end(self, request: Request[Any], end: int) -> int:
        """Where a chunk of a prompt that could go on to `end` should stop, so that a snapshot can be taken."""
        if not (self._recurrent and self._shares(request)):
            return end
        boundaries = range(request.cached // PAGE_TOKENS * PAGE_TOKENS + PAGE_TOKENS, end + 1, PAGE_TOKENS)
        last = boundaries[-1] if boundaries and end < len(request.tokens) else end
        return next((position for position in boundaries if _is_landmark(request, position)), last)

    def publish(self, request: Request[Any]) -> None:
        """After a step, hand the pages that it filled to the tree."""
        if not self._shares(request):
            return
        while len(request.path) < request.cached // PAGE_TOKENS:
            parent = self._tip(request)
            name = parent.next_name(request.tokens)
            if node := parent.children.get(name):
                self.tree.use([node])
            else:
                node = self.tree.add(parent, name, request.pages[parent.depth])
            self._adopt(request, [node])
        if self._recurrent and request.cached == self._tip(request).end:
            self._take_snapshot(request)

    def release(self, request: Request[Any]) -> None:
        request.cached = 0
        path, pages, request.path, request.pages = request.path, request.pages, [], []
        self.tree.pool.give_back(pages[len(path) :])
        self.tree.release(path)

    def retire(self, request: Request[Any]) -> None:
        path = request.path
        if request.latest_snapshot and not request.poisoned:
            self._save_snapshot(request, request.latest_snapshot)
        self.release(request)
        if request.poisoned and (idle := [node for node in path if not node.users]):
            self._forget(idle[0])
        if request.shares_prefix:
            self.tree.trim(max(self._limits.cached_pages, len(path) if self._limits.keeps_latest else 0))

    def recover(self, requests: Sequence[Request[Any]]) -> None:
        for request in requests:
            request.path = self.tree.path_of(request.tokens, request.pages)
            if request.cached < self._tip(request).end:  # it would write to shared pages
                request.cached, request.path, request.pages = 0, [], []
        self.tree.recount((each.path for each in requests), (page for each in requests for page in each.pages))

    def _shares(self, request: Request[Any]) -> bool:
        return request.shares_prefix and not request.poisoned and (not self._recurrent or self._limits.snapshots > 0)

    def _tip(self, request: Request[Any]) -> Node:
        return request.path[-1] if request.path else self.tree.root

    def _follow(self, request: Request[Any]) -> tuple[list[Node], bytes | None]:
        """The nodes beyond the request's own that it could skip, now in use, and the name of the first one missing."""
        found: list[Node] = []
        node = self._tip(request)
        while node.end + PAGE_TOKENS <= request.answered:
            name = node.next_name(request.tokens)
            if child := node.children.get(name):
                self.tree.use([child])
            elif self._folder and self.tree.available and (contents := self._folder.read(name)) is not None:
                (page,) = self.tree.take(1)
                self._memory.write_page(page, contents)
                child = self.tree.add(node, name, page)
            else:
                return found, name
            found.append(node := child)
        return found, None

    def _restore_state(self, request: Request[Any], found: list[Node]) -> int:
        """From the last of `found` that has a snapshot. Returns how many of them that skips."""
        for count, node in reversed(list(enumerate(found, 1))):
            snapshot = self.tree.snapshots.pop(node, None)
            if snapshot is None and self._folder:
                snapshot = self._folder.read(node.name + _STATE)
            if snapshot is not None:
                self.tree.keep_snapshot(node, snapshot)
                self._save_snapshot(request, node)
                request.cached = 0
                self._memory.write_slot(request.slot or 0, snapshot, node.end)
                return count
        return 0

    def _adopt(self, request: Request[Any], nodes: list[Node]) -> None:
        """Put the tree's pages in place of the request's own."""
        first, stop, shared = len(request.path), nodes[-1].depth, [node.page for node in nodes]
        own = [page for page, kept in zip(request.pages[first:stop], shared, strict=False) if page != kept]
        request.pages = request.pages[:first] + shared + request.pages[stop:]
        request.path += nodes
        self.tree.pool.give_back(own)
        for node in nodes:
            self._save_page(request, node)

    def _skip_to(self, request: Request[Any], position: int) -> None:
        saved = max(position - request.reached, 0)
        request.cached = position
        request.reached += saved
        request.reused += saved
        self.reused_tokens += saved

    def _take_snapshot(self, request: Request[Any]) -> None:
        node, last = request.path[-1], request.latest_snapshot
        if last and not last.landmark:
            self.tree.snapshots.pop(last, None)
        request.latest_snapshot = None if node in self.tree.snapshots else node
        if request.latest_snapshot:
            self.tree.keep_snapshot(node, self._memory.read_slot(request.slot or 0))
        if _is_landmark(request, node.end):
            node.landmark = True
            self._save_snapshot(request, node)

    def _save_page(self, request: Request[Any], node: Node) -> None:
        if self._folder:
            self._folder.keep(node.name, _used_ns(request, node), lambda: self._memory.read_page(node.page))

    def _save_snapshot(self, request: Request[Any], node: Node) -> None:
        if self._folder and node in self.tree.snapshots:
            self._folder.keep(node.name + _STATE, _used_ns(request, node), lambda: self.tree.snapshots[node])

    def _forget(self, first: Node) -> None:
        """Any page of a request that met NaN may hold it. Those that others still use go if they meet it too."""
        if self._folder:
            for node in (first, *first.below()):
                self._folder.remove(node.name)
                self._folder.remove(node.name + _STATE)
        self.tree.cut(first)


def _is_landmark(request: Request[Any], position: int) -> bool:
    ends = (request.prompt_tokens - 1, request.prompt_tokens - _REWRITTEN_TOKENS)
    before_an_end = any(0 <= end - position < PAGE_TOKENS for end in ends)
    return before_an_end or position in request.landmarks or not position % SNAPSHOT_INTERVAL


def _used_ns(request: Request[Any], node: Node) -> int:
    """A page is of no use without those before it, so it counts as a little older than they are."""
    return request.used_ns - 1000 * node.depth
