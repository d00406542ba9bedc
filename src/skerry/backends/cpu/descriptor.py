"""The step descriptor: the only memory that Python writes between steps. Recorded stages read their sizes from it."""

from collections.abc import Sequence

import numpy as np

from skerry.backends.cpu.kernels.attention import SECTION_TOKENS
from skerry.backends.cpu.kernels.matmul import Group
from skerry.backends.cpu.kernels.pages import Span
from skerry.backends.cpu.kernels.product import MAX_TOKENS
from skerry.backends.cpu.kernels.slots import Run
from skerry.executor import STEP_DRAFTS, Chunk, Limits, PageTable
from skerry.machine import reserve
from skerry.ops import Heads, Rotation

_FIRST, _COUNT = (Group.names.index(name) for name in ("first", "count"))
_TURNS_AT_A_TIME = 256
_BUNDLE_TOKENS = 24  # enough to pay for unpacking a panel, and few enough to share a step among many threads
_SPAN_ROWS = 48  # query rows that meet a page together; with their sums they about fill the nearest cache


def counter(value: int = 0) -> np.ndarray:
    return np.array([value], np.int64)


def span_tokens(layers: Sequence[Heads]) -> int:
    return max(_SPAN_ROWS // max((heads.queries // heads.cache.heads for heads in layers), default=1), 1)


def most_shared_spans(threads: int) -> int:
    """With few spans, heads alone are too few to go round, so threads take sections of the context."""
    return 2 * (threads - 1)


class RowSet:
    """Rows that buffers share, and their grouping for the matmul stage."""

    def __init__(self, capacity: int, most_groups: int) -> None:
        self.capacity, self.count = capacity, counter()
        self.groups, self.group_count = np.zeros((most_groups + 1, len(Group.names)), np.int64), counter()
        # Dense rows also come in smaller groups, for stages that would otherwise have too few items.
        self.bundles, self.bundle_count = self.groups[:0], counter()
        self.in_order = np.arange(capacity, dtype=np.int32)

    @classmethod
    def dense(cls, capacity: int) -> "RowSet":
        """Rows that Python sizes."""
        rows = cls(capacity, -(-capacity // MAX_TOKENS))
        rows.bundles = np.zeros((-(-capacity // _BUNDLE_TOKENS) + 1, len(Group.names)), np.int64)
        rows.bundles[:, _FIRST] = _BUNDLE_TOKENS * np.arange(len(rows.bundles))
        return rows

    def rows_by_expert(self, experts: int) -> np.ndarray:
        groups = self.groups[: self.group_count[0]]
        expert, count = (groups[:, Group.names.index(name)] for name in ("expert", "count"))
        return np.bincount(expert, count, experts).astype(np.int64)

    def resize(self, count: int) -> None:
        if count != self.count[0]:
            self.count[0] = -1  # so that Ctrl-C cannot leave the groups of one count beside another
            groups = -(-count // MAX_TOKENS)
            for index in range(groups):
                first = count * index // groups
                self.groups[index] = Group.pack(first=first, count=count * (index + 1) // groups - first)
            self.bundles[:, _COUNT] = np.minimum(count - self.bundles[:, _FIRST], _BUNDLE_TOKENS)
            self.bundle_count[0] = max(-(-count // _BUNDLE_TOKENS), 1)  # even no rows must be sorted into no groups
            self.group_count[0], self.count[0] = groups, count


class Descriptor:
    def __init__(self, limits: Limits, span_tokens: int, threads: int) -> None:
        self.span_tokens, self._context = span_tokens, limits.context
        self.tokens, self.outputs = RowSet.dense(limits.step_tokens), RowSet.dense(limits.step_tokens)
        self.ids, self.output_rows = np.zeros(limits.step_tokens, np.int32), np.zeros(limits.step_tokens, np.int32)
        self.output_places = np.zeros(limits.step_tokens, np.int32)  # of each row among the outputs, if it is one
        self.spans, self.span_count = np.zeros((limits.step_tokens, len(Span.names)), np.int64), counter()
        self.threads, self.slots = threads, limits.slots
        self.runs, self.run_count = np.zeros((limits.step_tokens, len(Run.names)), np.int64), counter()
        # Recurrent operations put the inputs of drafted tokens aside, and later run those that were right.
        self.drafts, self.draft_rows = RowSet(STEP_DRAFTS, 0), np.zeros(STEP_DRAFTS, np.int32)
        self.kept_runs, self.kept_run_count = np.zeros((STEP_DRAFTS, len(Run.names)), np.int64), counter()
        self._tables: list[PageTable] = []  # which the spans point into
        self.most_shared_spans = min(most_shared_spans(threads), limits.step_tokens)
        self.most_sections = -(-limits.context // SECTION_TOKENS)
        self.sections, self.span_sections = counter(), counter()
        self._turns: dict[Rotation, np.ndarray] = {}
        self._turns_ready = 0

    def turns(self, rotation: Rotation) -> np.ndarray:
        """Cosines and sines by position, filled in as far as any step has reached."""
        if rotation not in self._turns:
            shape = (self._context, 2, len(rotation.frequencies))
            self._turns[rotation] = reserve(4 * int(np.prod(shape))).view(np.float32).reshape(shape)
        return self._turns[rotation]

    def describe(self, chunks: Sequence[Chunk]) -> None:
        ids: list[int] = []
        output_rows: list[int] = []
        draft_rows: list[int] = []
        spans, runs, reach = [], [], 0
        self._tables = [PageTable.of(chunk.pages) for chunk in chunks]
        for chunk, pages in zip(chunks, self._tables, strict=True):
            count, own_pages = len(chunk.tokens), pages.int32.buffer_info()[0]
            for first in range(0, count, self.span_tokens):  # in the order of Span's slots
                spans.append((len(ids) + first, min(self.span_tokens, count - first), chunk.start + first, own_pages))
            runs.append((len(ids), count, chunk.start, chunk.slot, count - chunk.drafted))  # and of Run's
            ids.extend(chunk.tokens)
            output_rows.extend(range(len(ids) - chunk.outputs, len(ids)))
            draft_rows.extend(range(len(ids) - chunk.drafted, len(ids)))
            reach = max(reach, chunk.start + count)
        self.ids[: len(ids)], self.output_rows[: len(output_rows)] = ids, output_rows
        self.output_places[output_rows] = self.outputs.in_order[: len(output_rows)]
        self.spans[: len(spans)] = spans
        if self.slots:
            self.draft_rows[: len(draft_rows)], self.drafts.count[0] = draft_rows, len(draft_rows)
        self.runs[: len(runs)], self.run_count[0] = runs, len(runs)
        self.tokens.resize(len(ids))
        self.outputs.resize(len(output_rows))
        sections = -(-reach // SECTION_TOKENS) if len(spans) <= self.most_shared_spans else 1
        self.span_count[0], self.sections[0], self.span_sections[0] = len(spans), sections, len(spans) * sections
        while self._turns_ready < reach:
            positions = np.arange(self._turns_ready, min(self._turns_ready + _TURNS_AT_A_TIME, self._context))
            for rotation, table in self._turns.items():
                table[positions] = rotation.table(positions)
            self._turns_ready += len(positions)

    def describe_kept(self, chunks: Sequence[Chunk], counts: Sequence[int]) -> None:
        """Of the latest step's drafts, so many tokens of each."""
        first = runs = 0
        for chunk, count in zip(chunks, counts, strict=True):
            if count:
                self.kept_runs[runs] = first, count, chunk.start + len(chunk.tokens) - chunk.drafted, chunk.slot, count
                runs += 1
            first += chunk.drafted
        self.kept_run_count[0] = runs
