import sys
from pathlib import Path

import skerry
from skerry.engine import Engine, Generation, Sampler, Sampling
from skerry.executor import Limits
from tests.engine.hashing_executor import VOCABULARY, HashingExecutor, logits_after

ACCOUNTS = tuple(str(Path(skerry.__file__).parent / package) for package in ("engine", "cache"))


def start(step_tokens=48, context=256, pages=6, slots=0, cached_pages=99, snapshots=4, keeps_latest=False, folder=None):
    executor = HashingExecutor(Limits(step_tokens, context, pages, slots, cached_pages, keeps_latest, snapshots))
    return Engine(executor, executor, folder), executor


def submit(engine, prompt, count, seed=0, shares=True):
    request = Generation(list(prompt), Sampler(Sampling(seed=seed), VOCABULARY), count, frozenset(), shares)
    engine.submit(request)
    return request


def read(engine, request, count):
    tokens = []
    for _ in range(count):
        engine.wait([request])
        tokens.append(request.take()[0])
    return tokens


def alone(prompt, count, seed=0, logits_after=logits_after):
    """What a sequence gives with no engine and no cache."""
    sampler, tokens = Sampler(Sampling(seed=seed), VOCABULARY), list(prompt)
    for _ in range(count):
        tokens.append(sampler.choose(logits_after(tokens), tokens))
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


def assert_every_page_is_free(engine):
    """Or idle in the tree, and so free for the asking."""
    scheduler, tree = engine.scheduler, engine.scheduler.tree
    assert scheduler.schedule() == []
    assert (engine.statistics().held_pages, engine.statistics().cached_pages) == (0, len(list(tree.root.below())))
    assert len(tree.snapshots) <= engine.limits.snapshots
    assert sorted(tree.take(engine.limits.pages)) == list(range(engine.limits.pages))
    assert (tree.available, tree.size, tree.root.children, tree.snapshots) == (0, 0, {}, {})
    assert scheduler.slots.take(scheduler.slots.free) == list(range(engine.limits.slots))
