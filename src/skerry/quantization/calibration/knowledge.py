"""A stage's matrices as rounding sees them: values and their inputs' moments, with columns in the output's order."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from skerry.formats import dequantize
from skerry.quantization.calibration import Statistics
from skerry.quantization.calibration.moments import Moments
from skerry.quantization.calibration.smoothing import Smoothing
from skerry.quantization.rounding import Metric
from skerry.quantization.stages import Stage
from skerry.weights import Weight


@dataclass(frozen=True)
class Knowledge:
    """All that is known about a model's matrices."""

    statistics: Statistics
    importance: Mapping[Weight, np.ndarray]  # the user's importance matrix, in the model's order of columns
    columns: Mapping[Weight, np.ndarray]  # for the weights whose columns the output reorders
    smoothing: Smoothing

    def source(self, weight: Weight) -> Weight:
        """What is to be rounded in its place."""
        return self.smoothing.weights.get(weight, weight)

    @contextmanager
    def of(self, stage: Stage) -> Iterator["Matrices"]:
        with self.statistics.moments(stage) as moments:
            yield Matrices(self, moments)


def matrix_count(weight: Weight) -> int:
    return weight.shape[0] if len(weight.shape) > 2 else 1


@dataclass(frozen=True)
class Matrices:
    known: Knowledge
    moments: Moments

    def sites(self, weights: Iterable[Weight]) -> list[list[Weight]]:
        """Those of the weights that take part in a product, in groups that share a metric."""
        sites: defaultdict[object, list[Weight]] = defaultdict(list)
        for weight in weights:
            if site := self.moments.site(weight):
                sites[site, weight in self.known.columns and weight, weight in self.known.importance].append(weight)
        return list(sites.values())

    def values(self, weight: Weight, matrix: int, rows: slice) -> np.ndarray:
        """float32 [rows, columns]. The slice may have a step."""
        part = self.known.source(weight).member(matrix, weight.shape[-2:])
        start, stop, step = rows.indices(weight.shape[-2])
        values = dequantize(part.format, part.rows(start, stop)[::step])
        return values[:, self.known.columns[weight]] if weight in self.known.columns else values

    def metric(self, weight: Weight, matrix: int) -> Metric:
        known = self.known
        if weight in known.importance:
            moment = known.importance[weight].reshape(-1, weight.shape[-1])[matrix].copy()
        else:
            moment = self.moments.moment(weight, matrix)
        if (order := known.columns.get(weight)) is not None:
            moment = moment[np.ix_(*[order] * moment.ndim)]
        if (factors := known.smoothing.factors.get(weight)) is not None:
            moment /= factors if moment.ndim == 1 else np.outer(factors, factors)
        *embedding, own = known.statistics.effects(weight) or [0]
        if embedding and own:  # the head is the embedding too, where an error counts alike in every direction
            diagonal = moment if moment.ndim == 1 else moment.reshape(-1)[:: len(moment) + 1]
            diagonal += diagonal.mean() * embedding[0] / own
        return Metric(moment)

    def peak(self, weight: Weight) -> float:
        """The largest magnitude of its input."""
        return float((self.moments.peaks(weight) / self.known.smoothing.factors.get(weight, 1)).max())
