"""What each candidate format would cost in each weight, as KL divergence."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from itertools import compress

import numpy as np

from skerry.formats import F32, Format, GroupedScheme, dequantize
from skerry.layers.decoder import Decoder
from skerry.quantization.calibration import probe_format
from skerry.quantization.calibration.knowledge import Knowledge, Matrices, matrix_count
from skerry.quantization.encoder.encoder import largest_value
from skerry.quantization.rounding import Metric, expected_errors, round_matrix
from skerry.quantization.rounding.matrix import peak_of
from skerry.quantization.rounding.pieces import cut
from skerry.quantization.rounding.plain import grouped_format, is_stored_as, naming
from skerry.quantization.stages import Workers, stages_of
from skerry.weights import Weight
from skerry.weights.parts import gathered

Candidates = Mapping[Weight, Sequence[Format | GroupedScheme]]

_EXPERTS = 3  # of a layer, that stand for all
_ROWS = 96  # of each
_PRIOR = 0.1  # of the mean effect for each value, for a weight that was not probed
_UNSTORABLE = 1e9  # nats, for a format whose range a weight passes


def estimate_losses(
    decoder: Decoder, candidates: Candidates, known: Knowledge, calibrated: bool, workers: Workers
) -> dict[Weight, np.ndarray]:
    """The probes' divergence, times how a candidate's output error compares with theirs."""
    errors: dict[Weight, np.ndarray] = {}  # the probe's, and then each storable candidate's
    holds: dict[Weight, list[bool]] = {}
    with workers.stages_bar("Choosing formats", decoder) as advance:
        for stage in stages_of(decoder):
            weights = [weight for weight in stage.weights if weight in candidates]
            holds |= {w: _in_range(w, candidates[w], workers.pool) for w in weights if w not in holds}
            storable = {weight: list(compress(candidates[weight], holds[weight])) for weight in weights}
            with known.of(stage) as matrices:
                samples = [(site, matrix) for site in matrices.sites(weights) for matrix in _typical(matrices, site[0])]
                for found in workers.pool.map(partial(_site_errors, matrices, storable, calibrated), samples):
                    errors |= {weight: errors.get(weight, 0) + error for weight, error in found.items()}
            advance(1)
    for table in candidates.keys() - errors.keys():
        errors[table] = _table_errors(table, list(compress(candidates[table], holds[table])))
    effects = {weight: sum(known.statistics.effects(weight)) for weight in candidates}
    usual = sum(effects.values()) / sum(weight.size for weight in candidates)
    losses = {}
    for weight, formats in candidates.items():
        effect, losses[weight] = effects[weight] or _PRIOR * usual * weight.size, np.full(len(formats), _UNSTORABLE)
        losses[weight][holds[weight]] = effect * errors[weight][1:] / (errors[weight][0] or 1)
        losses[weight][[is_stored_as(weight, format) for format in formats]] = 0  # it is copied
    return losses


def _in_range(weight: Weight, formats: Sequence[Format | GroupedScheme], pool: Executor) -> list[bool]:
    """Whether each can hold the weight's largest value. If none can all are tried, and the first refuses by name."""
    peak = max(pool.map(lambda piece: peak_of(piece.encode().view(np.float32)), cut(weight, F32, 1)))
    holds = [peak <= largest_value(_for_weights(format, weight)) for format in formats]
    return holds if any(holds) else [True] * len(formats)


def _for_weights(format: Format | GroupedScheme, weight: Weight) -> Format:
    if isinstance(format, GroupedScheme):
        return grouped_format(replace(format, activations=None), weight.shape[-1])
    return format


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


def _table_errors(table: Weight, formats: Sequence[Format | GroupedScheme]) -> np.ndarray:
    """Its rows are looked up and not multiplied, so all columns count alike."""
    part = table.parts[0]
    rows = gathered(part, np.arange(0, part.shape[0], math.ceil(part.shape[0] / _ROWS)))
    even = Metric(np.ones(table.shape[-1], np.float32))
    return _errors(table, dequantize(part.format, rows), formats, even, calibrated=False)


def _errors(
    weight: Weight, values: np.ndarray, wanted: Sequence[Format | GroupedScheme], metric: Metric, calibrated: bool
) -> np.ndarray:
    def plain(format: Format) -> float:
        """With no feedback, the columns' errors are unrelated."""
        errors = dequantize(format, round_matrix(values, format, None)) - values
        return metric.unit * float(np.square(errors, dtype=np.float64).sum(0) @ metric.importance)

    formats, probe = [_for_weights(format, weight) for format in wanted], probe_format(weight)
    with naming(weight.parts[0]):
        own = expected_errors(values, formats, metric) if calibrated else map(plain, formats)
        return np.array([plain(probe if weight.shape[-1] % probe.block == 0 else formats[0]), *own])
