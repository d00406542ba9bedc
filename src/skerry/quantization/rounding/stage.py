"""Rounding a model by stages. They do not depend on each other, and no byte depends on the number of threads."""

import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing
from functools import partial

import numpy as np

from skerry.formats import Format, GroupedScheme
from skerry.machine import free_memory
from skerry.models import Model
from skerry.quantization.calibration.knowledge import Knowledge, Matrices, matrix_count
from skerry.quantization.exports import Plan
from skerry.quantization.rounding import Metric, round_matrix
from skerry.quantization.rounding.metric import metric_bytes
from skerry.quantization.rounding.plain import grouped_format, loses, naming
from skerry.quantization.stages import Stage, stages_of
from skerry.quantization.work import Work
from skerry.weights import Weight

_SLAB_VALUES = 4 << 20

Rounded = Generator[Iterator[tuple[Weight, list[np.ndarray]]], None, None]  # `round_stage`'s results, in any order
Rounder = Callable[[Knowledge, Sequence[tuple[Stage, Plan]]], Rounded]


def round_model(
    model: Model, plan: Plan, known: Knowledge, work: Work, rounder: Rounder, advance: Callable[[int], None]
) -> dict[Weight, Weight]:
    """The weights that calibration can help, as `work` keeps them. Those that it already has are not rounded again."""
    stages = stages_of(model.decoder)
    formats: dict[Weight, Format] = {}
    wanted: list[tuple[Stage, Plan]] = []
    for stage in stages:
        with known.of(stage) as matrices:
            lossy = [w for w in stage.weights if matrices.moments.site(w) and loses(known.source(w), plan[w])]
            formats |= {weight: _format_of(matrices, weight, plan[weight]) for weight in lossy}
        if missing := {weight: plan[weight] for weight in lossy if not work.has(weight, formats[weight])}:
            wanted.append((stage, missing))
    advance(len(stages) - len(wanted))
    with closing(rounder(known, wanted)) as results:
        for result in results:
            for weight, pieces in result:
                work.keep(weight, formats[weight], pieces)
            advance(1)
    kept = {weight: work.kept(weight, format) for weight, format in formats.items()}
    return kept | {weight: model.from_gguf_columns(weight, kept[weight]) for weight in kept if weight in known.columns}


def _format_of(matrices: Matrices, weight: Weight, planned: Format | GroupedScheme) -> Format:
    if not isinstance(planned, GroupedScheme):
        return planned
    input_scale = matrices.peak(weight) / 127 if planned.activations == "static" else None
    return grouped_format(planned, weight.shape[-1], input_scale)


def round_here(pool: Executor, known: Knowledge, wanted: Sequence[tuple[Stage, Plan]]) -> Rounded:
    for stage, plan in wanted:
        with known.of(stage) as matrices:
            yield round_stage(matrices, plan, pool)


def round_stage(matrices: Matrices, plan: Plan, pool: Executor) -> Iterator[tuple[Weight, list[np.ndarray]]]:
    """The stored rows, in pieces, of each weight in `plan`."""
    sites = matrices.sites(plan)
    formats = {weight: _format_of(matrices, weight, plan[weight]) for site in sites for weight in site}

    def slabs(weight: Weight) -> list[slice]:
        height = max(_SLAB_VALUES // weight.shape[-1], 1)
        return [slice(first, first + height) for first in range(0, weight.shape[-2], height)]

    def round_slab(weight: Weight, matrix: int, metric: Metric, rows: slice) -> np.ndarray:
        with naming(weight.parts[0]):
            return round_matrix(matrices.values(weight, matrix, rows), formats[weight], metric)

    def round_expert(site: Sequence[Weight], room: threading.Semaphore, matrix: int) -> list[list[np.ndarray]]:
        with room:  # until its metric is gone
            return round_site(site, matrix)

    def round_site(site: Sequence[Weight], matrix: int) -> list[list[np.ndarray]]:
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
            # Each expert has a metric of its own, and many threads could fill the memory with them.
            room = threading.Semaphore(max(free_memory() // 2 // metric_bytes(site[0].shape[-1]), 1))
            experts = list(pool.map(partial(round_expert, site, room), range(matrix_count(site[0]))))
            for place, weight in enumerate(site):
                yield weight, [piece for expert in experts for piece in expert[place]]
