"""How much the model's predictions suffer from rounding each weight.

Each weight in turn is rounded coarsely, and the change in its own block's output is measured. The changes of a run of
layers are added up, for attention and for the rest apart, and carried through the remaining layers beside the clean
state. What they do to the predictions is shared out among their weights by the size of each one's change.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from skerry.formats import FORMATS
from skerry.quantization.stages import Predictions, Run, Stage, steps_of
from skerry.weights import Weight

PROBE_FORMAT = FORMATS["Q4_0"]
_RUNS = 6  # of layers
_GAIN = 1.5  # lifts the changes clear of the noise that rounding activations adds

Coarsened = Callable[[Weight], Any]  # gives a context in which the stage runs with that weight in `PROBE_FORMAT`


class Probes:
    def __init__(self, sequences: Sequence[Sequence[int]]) -> None:
        self._steps = [step for sequence in sequences for step in steps_of([sequence])]  # logits take much memory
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

    def effects(self, run: Run, probed: Sequence[Weight], coarsened: Coarsened) -> list[tuple[str, float]]:
        """Given the head: the KL divergence that `PROBE_FORMAT` costs in each weight. A tied one is listed twice."""
        (_, clean), *noisy = self._states.items()
        divergences, own = {probe: 0.0 for probe, _ in noisy}, []
        for index, step in enumerate(self._steps):
            reference = Predictions(run(step, clean[index]))
            for probe, states in noisy:
                divergences[probe] += reference.divergences(run(step, states[index])).sum() / _GAIN**2
        for weight in probed:
            with coarsened(weight) as coarse:
                pairs = zip(self._steps, clean, strict=True)
                own.append((weight.gguf_name, sum(Predictions(run(*x)).divergences(coarse(*x)).sum() for x in pairs)))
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
