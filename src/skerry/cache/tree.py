"""Whole pages, found by all the tokens that lead up to their end."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from skerry.cache.layout import PAGE_TOKENS
from skerry.cache.pages import PagePool


@dataclass(eq=False, slots=True, repr=False)
class Node:
    name: bytes  # a digest of every token up to the page's end
    depth: int = 0  # in pages
    page: int = -1
    parent: "Node | None" = None
    children: dict[bytes, "Node"] = field(default_factory=dict)
    users: int = 0
    landmark: bool = False  # whether prompts are likely to branch here

    @property
    def end(self) -> int:
        return self.depth * PAGE_TOKENS

    def next_name(self, tokens: Sequence[int]) -> bytes:
        """Of the page that follows this one in a sequence."""
        return hashlib.sha256(self.name + array("i", tokens[self.end : self.end + PAGE_TOKENS]).tobytes()).digest()

    def below(self) -> Iterator["Node"]:
        """Parents before their children."""
        pending = list(self.children.values())
        while pending:
            node = pending.pop()
            pending += node.children.values()
            yield node


class PrefixTree:
    """Owns the pool. A sequence uses a path from the root, and a page that none uses is idle until it is evicted.

    A path is released from its end, so the least recently used page is always a leaf. A page leaves its old owner
    before it reaches the new one, so an interrupt can only upset the counts, which `recount` puts right.
    """

    def __init__(self, pages: int, snapshots: int) -> None:
        self.pool, self.root, self.size = PagePool(pages), Node(b""), 0
        self.idle: OrderedDict[Node, None] = OrderedDict()  # least recently used first
        self.snapshots: OrderedDict[Node, np.ndarray] = OrderedDict()  # of the recurrent state at a page's end; so too
        self._most_snapshots = snapshots

    @property
    def available(self) -> int:
        return self.pool.free + len(self.idle)

    def take(self, count: int) -> list[int]:
        while self.pool.free < count:
            self._evict(next(iter(self.idle)))
        return self.pool.take(count)

    def add(self, parent: Node, name: bytes, page: int) -> Node:
        """The caller uses `parent`, and then the new node."""
        node = parent.children[name] = Node(name, parent.depth + 1, page, parent, users=1)
        self.size += 1
        return node

    def use(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            node.users += 1
            self.idle.pop(node, None)

    def release(self, path: Sequence[Node]) -> None:
        for node in reversed(path):
            node.users -= 1
            if not node.users:
                self.idle[node] = None

    def trim(self, most_idle: int) -> None:
        while len(self.idle) > most_idle:
            self._evict(next(iter(self.idle)))

    def cut(self, node: Node) -> None:
        """Evict an idle node, and so all below it."""
        for each in reversed([node, *node.below()]):
            self._evict(each)

    def keep_snapshot(self, node: Node, snapshot: np.ndarray) -> None:
        self.snapshots[node] = snapshot
        while len(self.snapshots) > self._most_snapshots:
            self.snapshots.popitem(last=False)

    def path_of(self, tokens: Sequence[int], pages: Sequence[int]) -> list[Node]:
        """The nodes that own a sequence's leading pages."""
        path, node = [], self.root
        while node.depth < len(pages):
            child = node.children.get(node.next_name(tokens))
            if child is None or child.page != pages[node.depth]:
                break
            path.append(node := child)
        return path

    def recount(self, paths: Iterable[Sequence[Node]], held_pages: Iterable[int]) -> None:
        nodes = list(self.root.below())
        for node in nodes:
            node.users = 0
        self.size, self.idle = len(nodes), OrderedDict.fromkeys(reversed(nodes))
        self.snapshots = OrderedDict(item for item in self.snapshots.items() if item[0] in self.idle)
        for path in paths:
            self.use(path)
        self.pool.free_all_except([*held_pages, *(node.page for node in nodes)])

    def _evict(self, node: Node) -> None:
        if node.parent:
            del node.parent.children[node.name], self.idle[node]
            self.size -= 1
            self.snapshots.pop(node, None)
            self.pool.give_back([node.page])
