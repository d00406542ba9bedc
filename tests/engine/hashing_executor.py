import zlib

import numpy as np

from skerry.cache.layout import PAGE_TOKENS
from skerry.executor import SlotPositions, check_step

VOCABULARY = 50
POISON = VOCABULARY - 1  # never generated; a sequence that holds it gets NaN


def logits_after(tokens):
    logits = np.random.default_rng(zlib.crc32(bytes(tokens))).standard_normal(VOCABULARY, np.float32)
    logits[POISON] = np.nan if POISON in tokens else -np.inf
    return logits


class HashingExecutor:
    """Its cache holds the ids themselves, and logits hash what it reads back, so any slip in paging shows.

    With slots it is recurrent too: a slot's state is every id that it was given since it last started at 0.
    """

    def __init__(self, limits):
        self.limits = limits
        self.cache = np.zeros((limits.pages, PAGE_TOKENS), np.uint8)
        self.states, self.positions = {}, SlotPositions(limits, limits.slots > 0)
        self.steps, self.logits_after = [], logits_after
        self.before_step = lambda: None

    def run(self, chunks, state=None):
        check_step(chunks, self.limits, VOCABULARY)
        pages = [page for chunk in chunks for page in chunk.pages]
        written = [page for chunk in chunks for page in chunk.pages[chunk.start // PAGE_TOKENS :]]
        assert all(pages.count(page) == 1 for page in written)
        self.before_step()
        self.steps.append(chunks)
        with self.positions.advancing(chunks):
            logits = self.compute(chunks)
        for chunk in chunks:
            if chunk.drafted and self.limits.slots:
                self.positions.restore(chunk.slot, 0)
        return logits

    def keep_drafts(self, counts):
        for chunk, count in zip(self.steps[-1], counts, strict=True):
            assert 0 <= count <= chunk.drafted
            if self.limits.slots:
                del self.states[chunk.slot][chunk.start + len(chunk.tokens) - chunk.drafted + count :]
                self.positions.restore(chunk.slot, len(self.states[chunk.slot]))

    def compute(self, chunks):
        rows = []
        for chunk in chunks:
            for position, token in enumerate(chunk.tokens, chunk.start):
                self.cache[chunk.pages[position // PAGE_TOKENS], position % PAGE_TOKENS] = token
            held, end = self.cache[list(chunk.pages)].ravel().tolist(), chunk.start + len(chunk.tokens)
            if self.limits.slots:
                self.states[chunk.slot] = (self.states[chunk.slot] if chunk.start else []) + list(chunk.tokens)
                assert self.states[chunk.slot] == held[:end]
            rows += [self.logits_after(held[: position + 1]) for position in range(end - chunk.outputs, end)]
        return np.array(rows).reshape(-1, VOCABULARY)

    def read_page(self, page):
        return self.cache[page]

    def write_page(self, page, contents):
        self.cache[page] = contents

    def read_slot(self, slot):
        return np.array(self.states[slot], np.uint8)

    def write_slot(self, slot, contents, position):
        self.states[slot] = contents.tolist()
        self.positions.restore(slot, position)

    def close(self):
        self.cache = None
