"""A step as bytes. Ray passes those as they are, and its own pickler would be the larger part of a hop."""

import pickle
from collections.abc import Sequence

from skerry.cluster.cache import Errands
from skerry.engine.sampler import Draw
from skerry.executor import Chunk


def step_message(number: int, errands: Errands, chunks: Sequence[Chunk]) -> bytes:
    rows = [(each.tokens, each.start, tuple(each.pages), each.outputs, each.slot, each.drafted) for each in chunks]
    return pickle.dumps((number, errands, rows))


def read_step(message: bytes) -> tuple[int, Errands, list[Chunk]]:
    number, errands, rows = pickle.loads(message)
    return number, errands, [Chunk(*row) for row in rows]


def draws_message(draws: Sequence[Draw | None]) -> bytes:
    return pickle.dumps(draws)


def read_draws(message: bytes) -> Sequence[Draw | None]:
    draws: Sequence[Draw | None] = pickle.loads(message)
    return draws
