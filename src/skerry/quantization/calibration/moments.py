"""The second moments of a stage's inputs: summed as the engine runs, and stored compactly."""

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from skerry.backends.cpu.recording.watching import ProductInput
from skerry.weights import Weight

_STRIP = 128  # rows of a moment that are kept from the diagonal rightward, which is a little over half of it
_WAITING_BYTES = 160 << 20  # of inputs; a sum is worth its pass through memory only once an expert has many rows
_UNIT = 32767  # a correlation of 1
_NOISE_STRIDE = 16  # rows, of which one shows what rounding to int8 would do to all

# How many tokens a prior is worth. Neighbouring tokens are alike, so it takes several for each column to outweigh one.
_LAYER_TOKENS = 1.5  # for each column: that an expert's input is like its layer's
_UNRELATED_TOKENS = 6  # for each column: that the channels inside an expert are uncorrelated
_VARIANCE_TOKENS = 32  # in all: that they have the usual variance


class _Site:
    """The matrices that share one input: a linear layer's, or one for each expert or head."""

    def __init__(self, first: ProductInput) -> None:
        shape = first.weights[0].shape
        self.matrices, self.columns, self.is_shared = shape[0] if len(shape) > 2 else 1, shape[-1], first.is_shared
        self.strips = [np.zeros((self.matrices, *size), np.float32) for size in _strip_shapes(self.columns)]
        self.sums = np.zeros((self.matrices, 3))  # of the tokens, their weights, and the squares of those
        self.noises = {size: np.zeros((self.matrices, self.columns // size)) for size in _blocks_in(self.columns)}
        self.peaks = np.zeros((self.matrices, self.columns), np.float32)
        self.waiting: list[ProductInput] = []

    def absorb(self, matrix: int) -> None:
        runs = [slice(*np.searchsorted(each.matrices, (matrix, matrix + 1))) for each in self.waiting]
        x = np.concatenate([each.values[each.rows[run]] for each, run in zip(self.waiting, runs, strict=True)])
        shares = np.concatenate([each.shares[run] for each, run in zip(self.waiting, runs, strict=True)])
        self.peaks[matrix] = np.maximum(self.peaks[matrix], np.maximum(x.max(0, initial=0), -x.min(0, initial=0)))
        self.sums[matrix] += [(shares.astype(np.float64) ** power).sum() for power in (0, 2, 4)]
        x *= shares[:, None]
        for size, noise in self.noises.items():
            reach = abs(x[::_NOISE_STRIDE]).reshape(-1, self.columns // size, size).max(2)
            noise[matrix] += (reach * reach).sum(0) * (len(x) / max(len(reach), 1) / 127**2 / 12)
        for first, strip in zip(range(0, self.columns, _STRIP), self.strips, strict=True):
            strip[matrix] += x[:, first : first + _STRIP].T @ x[:, first:]

    def stored(self, name: str) -> Iterator[tuple[str, np.ndarray]]:
        yield f"{name}/sums", self.sums
        yield f"{name}/peaks", self.peaks
        yield from ((f"{name}/noise/{size}", noise) for size, noise in self.noises.items())
        for matrix in range(self.matrices):
            yield from _stored(f"{name}/{matrix}", [strip[matrix] for strip in self.strips])
        if self.matrices > 1 and self.is_shared:
            yield from _stored(f"{name}/all", [strip.sum(0) for strip in self.strips])
        else:
            energies = sum(np.trace(strip, 0, 1, 2) for strip in self.strips) / np.maximum(self.sums[:, 1], 1e-30)
            yield f"{name}/variance", np.median(energies[self.sums[:, 0] > 0]) / np.array(self.columns)


class MomentSums:
    """Σ (share · x)(share · x)ᵀ for each matrix. Its sums have one order, whatever the number of threads."""

    def __init__(self, pool: Executor) -> None:
        self._pool = pool
        self._sites: dict[tuple[Weight, ...], _Site] = {}
        self._step: list[ProductInput] = []

    def watch(self, seen: ProductInput) -> None:
        self._step.append(seen)

    def end_step(self, importance: np.ndarray) -> None:
        """`importance` multiplies the inputs of each of the step's tokens."""
        for seen in self._step:
            if seen.weights not in self._sites:
                self._sites[seen.weights] = _Site(seen)
            self._sites[seen.weights].waiting.append(replace(seen, shares=seen.shares * importance[seen.tokens]))
        self._step.clear()
        waiting = sum(each.values.nbytes for site in self._sites.values() for each in site.waiting)
        if waiting > max(_WAITING_BYTES, sum(site.strips[0].nbytes for site in self._sites.values())):
            self._absorb()

    def stored(self) -> Iterator[tuple[str, np.ndarray]]:
        """Arrays that `Moments` reads. A site goes by the name of its first weight."""
        self._absorb()
        names = [(weight.gguf_name, weights[0].gguf_name) for weights in self._sites for weight in weights]
        yield "sites", np.array(names, str).reshape(-1, 2)
        for weights, site in self._sites.items():
            yield from site.stored(weights[0].gguf_name)

    def _absorb(self) -> None:
        sites = [site for site in self._sites.values() if site.waiting]
        for task in [self._pool.submit(site.absorb, matrix) for site in sites for matrix in range(site.matrices)]:
            task.result()
        for site in sites:
            site.waiting.clear()


def stored_bytes(weight: Weight) -> int:
    """Of the moments of its inputs, nearly."""
    return 2 * math.prod(weight.shape[:-2]) * sum(map(math.prod, _strip_shapes(weight.shape[-1])))


def _blocks_in(columns: int) -> list[int]:
    return [size for size in (32, 256) if columns % size == 0]


def _strip_shapes(columns: int) -> list[tuple[int, int]]:
    return [(min(_STRIP, columns - first), columns - first) for first in range(0, columns, _STRIP)]


def _stored(name: str, strips: list[np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    """As root mean squares and 16-bit correlations, so that a weak channel keeps its precision beside a huge one."""
    roots = np.sqrt(np.concatenate([strip.diagonal() for strip in strips]))
    inverse = 1 / np.maximum(roots, 1e-15)
    correlations = [
        _whole(strip * inverse[first:] * (_UNIT * inverse[first : first + _STRIP, None]))
        for first, strip in zip(range(0, len(roots), _STRIP), strips, strict=True)
    ]
    yield f"{name}/roots", roots
    yield f"{name}/correlations", np.concatenate(correlations)


def _whole(correlations: np.ndarray) -> np.ndarray:
    """The errors of a long sum can take one a little past 1, where it would wrap round to -1."""
    whole: np.ndarray = np.rint(correlations).clip(-_UNIT, _UNIT).astype(np.int16).ravel()
    return whole


class Moments:
    """Reads a stage's stored sums."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._arrays, self._sites = arrays, dict(arrays["sites"].tolist())
        self._pooled: dict[str, np.ndarray] = {}

    def site(self, weight: Weight) -> str | None:
        """The same for weights that share an input. None for one that is in no product."""
        return self._sites.get(weight.gguf_name)

    def peaks(self, weight: Weight) -> np.ndarray:
        """The largest magnitude of each input column, as [matrices, columns]."""
        peaks: np.ndarray = self._arrays[f"{self.site(weight)}/peaks"]
        return peaks

    def counts(self, weight: Weight) -> np.ndarray:
        """How many tokens each matrix saw."""
        counts: np.ndarray = self._arrays[f"{self.site(weight)}/sums"][:, 0]
        return counts

    def rounding_noise(self, weight: Weight, matrix: int, block: int) -> np.ndarray:
        """For each block of columns, what rounding it to int8 would add to the moment's diagonal."""
        noise: np.ndarray = self._arrays[f"{self.site(weight)}/noise/{block}"][matrix]
        return noise

    def summed(self, weight: Weight, matrix: int) -> np.ndarray:
        return self._read(f"{self.site(weight)}/{matrix}", weight.shape[-1])

    def moment(self, weight: Weight, matrix: int) -> np.ndarray:
        """float32 [columns, columns]. The fewer tokens a matrix saw, the more it is drawn toward its layer's."""
        site = self._sites[weight.gguf_name]
        moment, sums = self.summed(weight, matrix), self._arrays[f"{site}/sums"]
        columns, (_, total, squares) = len(moment), sums[matrix]
        tokens = total**2 / squares if squares else 0.0  # as many of equal weight would be worth
        total = total or sums[:, 1].mean() / 1000
        if f"{site}/all/roots" in self._arrays:
            if site not in self._pooled:
                self._pooled[site] = self._read(f"{site}/all", columns)
            trust = tokens / (tokens + _LAYER_TOKENS * columns)
            moment *= np.float32(trust)
            moment += self._pooled[site] * np.float32((1 - trust) * total / (sums[:, 1].sum() or 1))
            return moment
        trust = tokens / (tokens + (_UNRELATED_TOKENS if len(sums) > 1 else _LAYER_TOKENS) * columns)
        variances = np.full(columns, self._arrays[f"{site}/variance"] * total)
        variances += (moment.diagonal() - variances) * (tokens / (tokens + _VARIANCE_TOKENS))
        moment *= np.float32(trust)
        np.fill_diagonal(moment, variances)
        return moment

    def _read(self, name: str, width: int) -> np.ndarray:
        roots, correlations = self._arrays[f"{name}/roots"], self._arrays[f"{name}/correlations"]
        moment, start = np.empty((width, width), np.float32), 0
        for first, (rows, columns) in zip(range(0, width, _STRIP), _strip_shapes(width), strict=True):
            strip = correlations[start : start + rows * columns].reshape(rows, columns) * roots[first:]
            strip *= roots[first : first + rows, None] / _UNIT
            moment[first : first + rows, first:], moment[first:, first : first + rows] = strip, strip.T
            start += rows * columns
        return moment
