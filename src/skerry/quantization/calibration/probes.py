"""How much the model's predictions suffer from rounding each weight.

Each weight in turn is rounded coarsely, and the change in its own block's output is measured. The changes of a run of
layers are added up, for attention and for the rest apart, and carried through the remaining layers beside the clean
state. What they do to the predictions is shared out among their weights by the size of each one's change.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from skerry.engine.predictions import Prediction
from skerry.formats import FORMATS, FloatFormat, Format
from skerry.layers.decoder import Decoder
from skerry.quantization.calibration.archives import read_archive, write_archive
from skerry.quantization.calibration.quick import QuickWeights
from skerry.quantization.calibration.samples import Sequences
from skerry.quantization.stages import Run, Stage, Workers, predictions, stages_of, steps_of
from skerry.weights import Weight

_EFFECTS = "effects.npz"
_RUNS = 6  # of layers
_GAIN = 1.5  # lifts the changes clear of the noise that rounding activations adds


def probe_format(weight: Weight) -> Format:
    """Q4_0 can hold a quantized weight's evenly spaced levels almost exactly, and would then show nothing."""
    is_on_levels = not isinstance(weight.format, FloatFormat) and not weight.format.name.startswith("IQ4")
    return FORMATS["IQ4_NL" if is_on_levels else "Q4_0"]


def read_effects(folder: Path) -> dict[str, list[float]]:
    """By the GGUF name of each weight that was probed. A head that is also the embedding has two."""
    effects: dict[str, list[float]] = {}
    with read_archive(folder / _EFFECTS) as arrays:
        for name, effect in zip(arrays["names"].tolist(), arrays["effects"].tolist(), strict=True):
            effects.setdefault(name, []).append(effect)
    return effects


def probe(decoder: Decoder, sequences: Sequences, probes_all: bool, folder: Path, workers: Workers) -> None:
    """Writes what `read_effects` reads, unless that is there. It carries on from whatever stage it had reached.

    Rounding alone needs only the effects of a head that is also the embedding, to weigh its two uses.
    """
    quick, tied = QuickWeights(decoder, workers), {decoder.embed.table} & {decoder.head.projection.weight}
    wanted = quick.matrices if probes_all else quick.matrices & tied
    if (folder / _EFFECTS).exists() and read_effects(folder).keys() >= {weight.gguf_name for weight in wanted}:
        return
    effects = []
    if wanted:
        carried = folder / f"carried-probes-{len(wanted)}.npz"
        effects = _effects(decoder, sequences, quick, wanted, carried, workers)
    names, values = np.array([name for name, _ in effects], str), np.array([value for _, value in effects], float)
    write_archive(folder / _EFFECTS, [("names", names), ("effects", values)])


def _effects(
    decoder: Decoder, sequences: Sequences, quick: QuickWeights, wanted: set[Weight], carried: Path, workers: Workers
) -> list[tuple[str, float]]:
    probes, (*body, head) = _Probes(sequences), stages_of(decoder)
    if carried.exists():
        with read_archive(carried) as arrays:
            probes.restore(arrays)
    with workers.stages_bar("Probing what each weight's errors cost", decoder) as advance:
        advance(probes.done)
        for stage in body[probes.done :]:
            probes.advance(_ProbedStage(stage, quick, wanted, workers.threads))
            write_archive(carried, probes.stored())
            advance(1)
        effects = probes.effects(_ProbedStage(head, quick, wanted, workers.threads))
        advance(1)
    return effects


class _ProbedStage:
    def __init__(self, stage: Stage, quick: QuickWeights, wanted: Collection[Weight], threads: int) -> None:
        self.stage, self.probed = stage, [weight for weight in stage.weights if weight in wanted]
        self._quick, self._weights, self._threads = quick, quick.of(stage), threads

    def clean(self) -> AbstractContextManager[Run]:
        return self.stage.running(self._weights, self._threads)

    def coarsened(self, weight: Weight) -> AbstractContextManager[Run]:
        coarse = self._quick.in_memory(weight, probe_format(weight))
        return self.stage.running(self._weights | {weight: coarse}, self._threads)


class _Probes:
    def __init__(self, sequences: Sequences) -> None:
        self.done = 0  # stages
        self._steps = [step for sequence in sequences for step in steps_of([sequence])]
        self._states: dict[str, list[Any]] = {"clean": [None] * len(self._steps)}
        self._changes: list[tuple[str, str, float]] = []  # a probe, a weight, and the relative energy of its change

    def advance(self, stage: _ProbedStage) -> None:
        before = self._states["clean"]
        with stage.clean() as run:
            self._states = {probe: list(map(run, self._steps, states)) for probe, states in self._states.items()}
        clean = self._states["clean"]
        for weight in stage.probed:
            probe = _probe_of(stage.stage, weight)
            with stage.coarsened(weight) as coarse:
                changes = list(map(np.subtract, map(coarse, self._steps, before), clean))
            energy = sum((_squares(change) / _squares(x)).sum() for change, x in zip(changes, clean, strict=True))
            self._changes.append((probe, weight.gguf_name, float(energy)))
            noisy = self._states.get(probe, clean)
            self._states[probe] = [x + change * _GAIN for x, change in zip(noisy, changes, strict=True)]
        self.done += 1

    def effects(self, head: _ProbedStage) -> list[tuple[str, float]]:
        """The KL divergence that its `probe_format` costs in each weight. A tied one is listed twice."""
        (_, clean), *noisy = self._states.items()
        divergences, own = {probe: 0.0 for probe, _ in noisy}, []
        with head.clean() as run:

            def summed(state: np.ndarray, others: Sequence[tuple[Run, np.ndarray]]) -> list[float]:
                """How far each of the others' predictions are from the clean state's, over its tokens."""
                vocabulary = head.stage.decoder.vocabulary
                rows = zip(*(predictions(*each, vocabulary) for each in ((run, state), *others)), strict=True)
                by_token = [list(map(Prediction(theirs).divergence, ours)) for theirs, *ours in rows]
                return [float(np.sum(column)) for column in zip(*by_token, strict=True)]

            for index, state in enumerate(clean):
                for probe, total in zip(divergences, summed(state, [(run, x[index]) for _, x in noisy]), strict=True):
                    divergences[probe] += total / _GAIN**2
            for weight in head.probed:
                with head.coarsened(weight) as coarse:
                    own.append((weight.gguf_name, sum(summed(state, [(coarse, state)])[0] for state in clean)))
        totals = {probe: sum(energy for name, _, energy in self._changes if name == probe) for probe in divergences}
        shared = [(name, divergences[probe] * energy / (totals[probe] or 1)) for probe, name, energy in self._changes]
        tokens = sum(map(len, clean))
        return [(name, float(divergence) / tokens) for name, divergence in shared + own]

    def stored(self) -> Iterator[tuple[str, np.ndarray]]:
        yield "done", np.array(self.done)
        yield "probes", np.array(list(self._states))
        yield "changes", np.array([(*names, energy.hex()) for *names, energy in self._changes], str)
        for probe, states in self._states.items():
            yield from ((f"{probe}/{index}", state) for index, state in enumerate(states))

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.done, steps = int(arrays["done"]), range(len(self._steps))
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
