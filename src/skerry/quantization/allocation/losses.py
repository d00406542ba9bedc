"""What each candidate format would cost in each weight, as KL divergence."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

import numpy as np

from skerry.formats import Format, GroupedScheme, dequantize
from skerry.layers.decoder import Decoder
from skerry.quantization.calibration import PROBE_FORMAT
from skerry.quantization.matrices import Knowledge, Matrices, matrix_count, naming
from skerry.quantization.pieces import grouped_format
from skerry.quantization.rounding import Metric, expected_errors, round_matrix
from skerry.quantization.stages import stages_of
from skerry.weights import Weight

Candidates = Mapping[Weight, Sequence[Format | GroupedScheme]]

_EXPERTS = 3  # of a layer, that stand for all
_ROWS = 96  # of each
_PRIOR = 0.1  # of the mean effect for each value, for a weight that was not probed


def estimate_losses(
    decoder: Decoder,
    candidates: Candidates,
    known: Knowledge,
    calibrated: bool,
    pool: Executor,
    advance: Callable[[int], None],
) -> dict[Weight, np.ndarray]:
    """The probes' divergence, times how a candidate's output error compares with theirs. `advance` counts stages."""
    errors: dict[Weight, np.ndarray] = {}  # the probe's, and then each candidate's
    for stage in stages_of(decoder):
        with known.of(stage) as matrices:
            sites = matrices.sites(weight for weight in stage.weights if weight in candidates)
            samples = [(site, matrix) for site in sites for matrix in _typical(matrices, site[0])]
            for found in pool.map(partial(_site_errors, matrices, candidates, calibrated), samples):
                errors |= {weight: errors.get(weight, 0) + error for weight, error in found.items()}
        advance(1)
    for weight in candidates.keys() - errors.keys():  # tables, whose rows are looked up and not multiplied
        part = weight.parts[0]
        rows = [part.rows(row, row + 1) for row in range(part.shape[0])[:: -(-part.shape[0] // _ROWS)]]
        values, even = dequantize(part.format, np.concatenate(rows)), Metric(np.ones(weight.shape[-1], np.float32))
        errors[weight] = _errors(weight, values, candidates[weight], even, calibrated=False)
    effects = {weight: sum(known.statistics.effects(weight)) for weight in candidates}
    usual = sum(effects.values()) / sum(weight.size for weight in candidates)
    return {
        weight: (effects[weight] or _PRIOR * usual * weight.size) * errors[weight][1:] / (errors[weight][0] or 1)
        for weight in candidates
    }


def _typical(matrices: Matrices, weight: Weight) -> list[int]:
    """Experts at even steps through the layer's tokens, so that the most used are the most likely to be taken."""
    if matrix_count(weight) == 1:
        return [0]
    counts = matrices.moments.counts(weight)
    order = np.argsort(counts, kind="stable")
    marks = (np.arange(_EXPERTS) + 0.5) / _EXPERTS * counts.sum()
    return sorted(set(order[np.searchsorted(np.cumsum(counts[order]), marks)].tolist()))


def _site_errors(
    matrices: Matrices, candidates: Candidates, calibrated: bool, sample: tuple[Sequence[Weight], int]
) -> dict[Weight, np.ndarray]:
    site, matrix = sample
    metric, found = matrices.metric(site[0], matrix), {}
    for weight in site:
        values = matrices.values(weight, matrix, slice(None, None, max(weight.shape[-2] // _ROWS, 1) | 1))
        found[weight] = _errors(weight, values, candidates[weight], metric, calibrated)
        if weight not in matrices.known.importance:
            # Engines round a product's input to int8 over the width of the format's blocks, so wide blocks cost more.
            energies = (values * values).sum(0)
            for place, format in enumerate(candidates[weight], 1):
                if not isinstance(format, GroupedScheme):
                    noise = matrices.moments.rounding_noise(weight, matrix, format.block)
                    found[weight][place] += noise @ energies.reshape(len(noise), -1).sum(1)
    return found


def _errors(
    weight: Weight, values: np.ndarray, wanted: Sequence[Format | GroupedScheme], metric: Metric, calibrated: bool
) -> np.ndarray:
    def plain(format: Format) -> float:
        """With no feedback, the columns' errors are unrelated."""
        errors = dequantize(format, round_matrix(values, format, None)) - values
        return metric.unit * float(np.square(errors, dtype=np.float64).sum(0) @ metric.importance)

    formats = [
        grouped_format(replace(format, activations=None), weight.shape[-1])
        if isinstance(format, GroupedScheme)
        else format
        for format in wanted
    ]
    with naming(weight):
        own = expected_errors(values, formats, metric) if calibrated else map(plain, formats)
        return np.array([plain(PROBE_FORMAT if weight.shape[-1] % PROBE_FORMAT.block == 0 else formats[0]), *own])
