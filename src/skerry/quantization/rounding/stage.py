"""Rounding one stage's weights. Stages do not depend on each other, and no byte depends on the number of threads."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial

import numpy as np

from skerry.formats import Format, GroupedScheme
from skerry.quantization.calibration.knowledge import Knowledge, Matrices, matrix_count, naming
from skerry.quantization.exports import Plan
from skerry.quantization.rounding import Metric, round_matrix
from skerry.quantization.rounding.plain import grouped_format
from skerry.quantization.stages import Stage
from skerry.weights import Weight

_SLAB_VALUES = 4 << 20

Rounded = Generator[Iterator[tuple[Weight, list[np.ndarray]]], None, None]  # `round_stage`'s results, in any order
Rounder = Callable[[Knowledge, Sequence[tuple[Stage, Plan]]], Rounded]


def formats_of(matrices: Matrices, weight: Weight, planned: Format | GroupedScheme) -> list[Format]:
    """One for all of the weight's matrices, or one for each where they have static input scales of their own."""
    if not isinstance(planned, GroupedScheme):
        return [planned]
    if planned.activations != "static":
        return [grouped_format(planned, weight.shape[-1])]
    peaks = np.array([matrices.peak(weight, matrix) for matrix in range(matrix_count(weight))])
    counts = matrices.moments.counts(weight)
    peaks[counts < weight.shape[-1]] = peaks.max()  # a few tokens do not show how far an expert's input can reach
    return [grouped_format(planned, weight.shape[-1], peak / 127) for peak in peaks]


def round_here(pool: Executor, known: Knowledge, wanted: Sequence[tuple[Stage, Plan]]) -> Rounded:
    for stage, plan in wanted:
        with known.of(stage) as matrices:
            yield round_stage(matrices, plan, pool)


def round_stage(matrices: Matrices, plan: Plan, pool: Executor) -> Iterator[tuple[Weight, list[np.ndarray]]]:
    """The stored rows, in pieces, of each weight in `plan`."""
    sites = matrices.sites(plan)
    formats = {weight: formats_of(matrices, weight, plan[weight])[0] for site in sites for weight in site}

    def slabs(weight: Weight) -> list[slice]:
        height = max(_SLAB_VALUES // weight.shape[-1], 1)
        return [slice(first, first + height) for first in range(0, weight.shape[-2], height)]

    def round_slab(weight: Weight, matrix: int, metric: Metric, rows: slice) -> np.ndarray:
        with naming(weight):
            return round_matrix(matrices.values(weight, matrix, rows), formats[weight], metric)

    def round_expert(site: Sequence[Weight], matrix: int) -> list[list[np.ndarray]]:
        metric = matrices.metric(site[0], matrix)
        return [[round_slab(weight, matrix, metric, rows) for rows in slabs(weight)] for weight in site]

    plain = [site for site in sites if matrix_count(site[0]) == 1]
    metrics = pool.map(lambda site: matrices.metric(site[0], 0), plain)
    started = {
        weight: pool.map(partial(round_slab, weight, 0, metric), slabs(weight))
        for site, metric in zip(plain, metrics, strict=True)
        for weight in site
    }
    yield from ((weight, list(pieces)) for weight, pieces in started.items())
    for site in sites:
        if site not in plain:
            experts = list(pool.map(partial(round_expert, site), range(matrix_count(site[0]))))
            for place, weight in enumerate(site):
                yield weight, [piece for expert in experts for piece in expert[place]]
