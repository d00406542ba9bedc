"""Starting engines on the hashing executor, and reading from them."""

import random
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import skerry
from skerry.engine import Engine, Generation, Sampler, Sampling
from skerry.executor import Limits
from tests.engine.hashing_executor import POISON, VOCABULARY, HashingExecutor, logits_after

ACCOUNTS = tuple(str(Path(skerry.__file__).parent / package) for package in ("engine", "cache"))
LIMITS = {"step_tokens": 48, "context": 256, "pages": 6, "cached_pages": 99, "snapshots": 4}
PERIOD = 23


def copying(strength):
    """A model that tends to repeat the token from PERIOD places back, and still depends on every token."""

    def logits(tokens):
        row = logits_after(tokens)
        row[tokens[-min(PERIOD, len(tokens))]] += strength
        return row

    return logits


def text(seed, length=2 * PERIOD):
    """What a copying model would go on with."""
    return (random.Random(seed).sample(range(POISON), PERIOD) * 9)[:length]


def cost(share=1.0):
    """Each row reads `share` of the weights."""
    return SimpleNamespace(
        weights=lambda rows: (1 - (1 - share) ** rows) / share, sequence=lambda _: 0, row=lambda _: 0.15, rollback=0
    )


def start(folder=None, logits=logits_after, drafting=None, **limits):
    executor = HashingExecutor(Limits(**LIMITS | limits))
    executor.logits_after = logits
    return Engine(executor, executor, folder, drafting), executor


def submit(engine, prompt, count, seed=0, shares=True, **sampling):
    sampler = Sampler(Sampling(seed=seed, **sampling), VOCABULARY, len(prompt))
    engine.submit(request := Generation(list(prompt), sampler, count, frozenset(), shares))
    return request


def read(engine, request, count):
    tokens = []
    for _ in range(count):
        engine.wait([request])
        tokens.append(request.take()[0])
    return tokens


def alone(prompt, count, seed=0, logits=logits_after, **sampling):
    """What a sequence gives with no engine and no cache."""
    sampler, tokens = Sampler(Sampling(seed=seed, **sampling), VOCABULARY, len(prompt)), list(prompt)
    for _ in range(count):
        tokens.append(sampler.choose(logits(tokens), tokens))
    return tokens[len(prompt) :]


def step_with_an_interrupt(engine, at, until=()):
    """Step once, and on until those requests end. Returns whether Ctrl-C at the call numbered `at` came in time."""

    def interrupt(frame, event, _):
        nonlocal at
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(ACCOUNTS):
            at -= frame.f_code.co_name not in ("<genexpr>", "below")  # a generator being closed would swallow it
            if not at:
                raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        engine._step(engine.check_open())
        while not all(request.finished for request in until):
            engine._step(engine.check_open())
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def assert_the_accounts_balance(engine):
    """Each page and slot has exactly one owner, and each node of the tree knows its users."""
    scheduler, tree = engine.scheduler, engine.scheduler.tree
    nodes, requests = list(tree.root.below()), scheduler._requests
    own = [page for request in requests for page in request.pages[len(request.path) :]]
    slots = [request.slot for request in requests if request.slot is not None]
    for pool, held in ((tree.pool, own + [node.page for node in nodes]), (scheduler.slots, slots)):
        assert sorted(held + pool._returned) == list(range(pool._first_unused))
        assert pool._first_unused <= pool._pages
    users = Counter(node for request in requests for node in request.path)
    assert users == {node: node.users for node in nodes if node.users}
    assert (set(tree.idle), tree.size) == (set(nodes) - set(users), len(nodes))
    assert set(tree.snapshots) <= set(nodes)
    assert all([node.page for node in each.path] == each.pages[: len(each.path)] for each in requests)


def assert_every_page_is_free(engine):
    """Or idle in the tree, and so free for the asking."""
    scheduler, tree = engine.scheduler, engine.scheduler.tree
    assert scheduler.schedule() == []
    assert (engine.statistics().held_pages, engine.statistics().cached_pages) == (0, len(list(tree.root.below())))
    assert len(tree.snapshots) <= engine.limits.snapshots
    assert sorted(tree.take(engine.limits.pages)) == list(range(engine.limits.pages))
    assert (tree.available, tree.size, tree.root.children, tree.snapshots) == (0, 0, {}, {})
    assert scheduler.slots.take(scheduler.slots.free) == list(range(engine.limits.slots))
