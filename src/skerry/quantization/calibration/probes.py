"""How much the model's predictions suffer from rounding each weight.

Each weight in turn is rounded coarsely, and the change in its own block's output is measured. The changes of a run of
layers are added up, for attention and for the rest apart, and carried through the remaining layers beside the clean
state. What they do to the predictions is shared out among their weights by the size of each one's change.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from skerry.engine.predictions import Prediction
from skerry.formats import FORMATS, FloatFormat, Format
from skerry.quantization.stages import Run, Stage, predictions, steps_of
from skerry.weights import Weight

_RUNS = 6  # of layers
_GAIN = 1.5  # lifts the changes clear of the noise that rounding activations adds

Coarsened = Callable[[Weight], Any]  # gives a context in which the stage runs with that weight in its `probe_format`


def probe_format(weight: Weight) -> Format:
    """Q4_0 can hold a quantized weight's evenly spaced levels almost exactly, and would then show nothing."""
    is_on_levels = not isinstance(weight.format, FloatFormat) and not weight.format.name.startswith("IQ4")
    return FORMATS["IQ4_NL" if is_on_levels else "Q4_0"]


class Probes:
    def __init__(self, sequences: Sequence[Sequence[int]]) -> None:
        self._steps = [step for sequence in sequences for step in steps_of([sequence])]
        self._states: dict[str, list[Any]] = {"clean": [None] * len(self._steps)}
        self._changes: list[tuple[str, str, float]] = []  # a probe, a weight, and the relative energy of its change

    def advance(self, stage: Stage, run: Run, probed: Sequence[Weight], coarsened: Coarsened) -> None:
        before = self._states["clean"]
        self._states = {probe: list(map(run, self._steps, states)) for probe, states in self._states.items()}
        clean = self._states["clean"]
        for weight in probed:
            probe = _probe_of(stage, weight)
            with coarsened(weight) as coarse:
                changes = [coarse(*given) - x for *given, x in zip(self._steps, before, clean, strict=True)]
            energy = sum((_squares(change) / _squares(x)).sum() for change, x in zip(changes, clean, strict=True))
            self._changes.append((probe, weight.gguf_name, float(energy)))
            noisy = self._states.get(probe, clean)
            self._states[probe] = [x + change * _GAIN for x, change in zip(noisy, changes, strict=True)]

    def effects(self, head: Stage, run: Run, probed: Sequence[Weight], coarsened: Coarsened) -> list[tuple[str, float]]:
        """The KL divergence that its `probe_format` costs in each weight. A tied one is listed twice."""

        def summed(state: np.ndarray, others: Sequence[tuple[Run, np.ndarray]]) -> list[float]:
            rows = zip(*(predictions(*x, head.decoder.vocabulary) for x in ((run, state), *others)), strict=True)
            by_token = [list(map(Prediction(theirs).divergence, ours)) for theirs, *ours in rows]
            return [float(np.sum(column)) for column in zip(*by_token, strict=True)]

        (_, clean), *noisy = self._states.items()
        divergences, own = {probe: 0.0 for probe, _ in noisy}, []
        for index, state in enumerate(clean):
            for probe, total in zip(divergences, summed(state, [(run, x[index]) for _, x in noisy]), strict=True):
                divergences[probe] += total / _GAIN**2
        for weight in probed:
            with coarsened(weight) as coarse:
                own.append((weight.gguf_name, sum(summed(state, [(coarse, state)])[0] for state in clean)))
        totals = {probe: sum(energy for name, _, energy in self._changes if name == probe) for probe in divergences}
        shared = [(name, divergences[probe] * energy / (totals[probe] or 1)) for probe, name, energy in self._changes]
        tokens = sum(map(len, clean))
        return [(name, float(divergence) / tokens) for name, divergence in shared + own]

    def stored(self) -> Iterator[tuple[str, np.ndarray]]:
        yield "probes", np.array(list(self._states))
        yield "changes", np.array([(*names, energy.hex()) for *names, energy in self._changes], str)
        for probe, states in self._states.items():
            yield from ((f"{probe}/{index}", state) for index, state in enumerate(states))

    def restore(self, arrays: Mapping[str, Any]) -> None:
        steps = range(len(self._steps))
        self._states = {probe: [arrays[f"{probe}/{index}"] for index in steps] for probe in arrays["probes"].tolist()}
        self._changes = [(probe, name, float.fromhex(energy)) for probe, name, energy in arrays["changes"].tolist()]


def _probe_of(stage: Stage, weight: Weight) -> str:
    if not stage.index:
        return "embedding"
    run = (stage.index - 1) * _RUNS // len(stage.decoder.blocks)
    return f"{'attention' if weight.role == 'attention' else 'feedforward'} {run}"


def _squares(x: np.ndarray) -> np.ndarray:
    squares: np.ndarray = np.einsum("ij,ij->i", x, x, dtype=np.float64) + 1e-30
    return squares
