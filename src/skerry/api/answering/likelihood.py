"""How likely a model finds given continuations, many at a time."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from skerry.engine import Engine, Scoring
from skerry.engine.predictions import log_softmax
from skerry.planning.placement.capacity import BATCH_SEQUENCES


class Likelihood(NamedTuple):
    log_probability: float  # of the whole continuation, in nats
    greedy: bool  # whether each of its tokens is the likeliest


class Question(NamedTuple):
    """Checked ids. The last `scored` of them are the continuation, and at least one comes before."""

    ids: list[int]
    scored: int


def likelihoods(engine: Engine, questions: Sequence[Question]) -> list[Likelihood]:
    """Continuations that differ only in their last token share one pass, and others share their prompt's pages."""
    sharing: dict[tuple[tuple[int, ...], int], list[int]] = defaultdict(list)
    for index, (ids, count) in enumerate(questions):
        if count:
            sharing[tuple(ids[:-1]), count].append(index)
    totals, greedy = [0.0] * len(questions), [True] * len(questions)
    waiting = deque(sorted(sharing.items()))  # so that those with a prefix in common run together
    running: dict[Scoring, tuple[list[int], Iterator[int]]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < BATCH_SEQUENCES:
                (inputs, count), indices = waiting.popleft()
                request = Scoring(list(inputs), shares_prefix=True)
                request.answered, request.watched = len(inputs) - count, False
                running[request] = indices, iter(range(-count, 0))
                engine.submit(request)
            engine.wait(running)
            for request, (indices, positions) in list(running.items()):
                while request.results:
                    for row, position in zip(map(log_softmax, request.take()), positions, strict=False):
                        best = row.argmax()
                        for index in indices:
                            target = questions[index].ids[position]
                            totals[index] += float(row[target])
                            greedy[index] &= bool(target == best)
                        if position == -1:
                            del running[request]
    finally:
        for request in running:
            request.cancel()
    return list(map(Likelihood, totals, greedy))
