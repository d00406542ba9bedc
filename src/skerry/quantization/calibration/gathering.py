"""The calibration run: every sample through one stage after another, with what is learnt written as it goes."""

from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Executor
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np

from skerry.errors import SkerryError
from skerry.formats import FORMATS, FloatFormat, Format, row_bytes
from skerry.layers.decoder import Decoder
from skerry.ops import Linear
from skerry.planning.suitability import Suitability
from skerry.quantization.calibration.archives import read_archive, write_archive
from skerry.quantization.calibration.moments import MomentSums
from skerry.quantization.calibration.probes import Probes, probe_format
from skerry.quantization.calibration.samples import Samples
from skerry.quantization.rounding.pieces import Piece, cut
from skerry.quantization.stages import Run, Stage, stages_of, steps_of
from skerry.rules import Match, Rule
from skerry.weights import Weight, picked_rows
from skerry.weights.parts import Derived

EFFECTS = "effects.npz"  # written last
CARRIED = "carried.npz"  # what the next stage starts from
_QUICK_FORMAT = FORMATS["Q8_0"]  # three times as fast as floats, and near enough for statistics


def moments_path(folder: Path, stage: Stage) -> Path:
    return folder / f"moments-{stage.index}.npz"


def gather(
    decoder: Decoder, samples: Samples, folder: Path, pool: Executor, threads: int, advance: Callable[[int], None]
) -> None:
    """Carries on from whatever stage `folder` has reached. `advance` counts stages."""
    steps, probes = steps_of([*samples.training, *samples.openings]), Probes(samples.probes)
    carried, done = folder / CARRIED, 0
    if carried.exists():
        with read_archive(carried) as arrays:
            done = int(arrays["done"])
            probes.restore(arrays)
    advance(done)
    matrices = set(Suitability(decoder).suited(Rule(Match(), _QUICK_FORMAT)))

    def learn(stage: Stage) -> Generator[tuple[str, np.ndarray], None, None]:
        """Yields what the next stage starts from. The states of all the tokens are never in memory together."""
        probed = [w for w in stage.weights if w in matrices and not w.stays_in_file and w.shape[-1] % 32 == 0]
        quick = {w: _in_memory(w, _QUICK_FORMAT, pool, threads) for w in probed if isinstance(w.format, FloatFormat)}
        sums = MomentSums(pool)
        states: AbstractContextManager[Mapping[str, np.ndarray]] = (
            read_archive(carried) if stage.index else nullcontext({})
        )
        with states as before, _without_logits(stage).running(quick, threads, sums.watch) as run:
            for index, step in enumerate(steps):
                state = _finite(run(step, before.get(f"state/{index}")), stage)
                sums.end_step(np.ones(len(state), np.float32) if stage.is_head else _importance(state))
                yield f"state/{index}", state
        write_archive(moments_path(folder, stage), sums.stored())
        del sums

        def coarsened(weight: Weight) -> AbstractContextManager[Run]:
            return stage.running(quick | {weight: _in_memory(weight, probe_format(weight), pool, threads)}, threads)

        with stage.running(quick, threads) as run:
            if stage.is_head:
                effects = [(name, effect.hex()) for name, effect in probes.effects(stage, run, probed, coarsened)]
                write_archive(folder / EFFECTS, [("effects", np.array(effects, str))])
            else:
                probes.advance(stage, run, probed, coarsened)
                yield from probes.stored()
        yield "done", np.array(stage.index + 1)

    for stage in stages_of(decoder)[done:]:
        with closing(learn(stage)) as arrays_after:
            write_archive(carried, arrays_after)
        advance(1)


def _importance(state: np.ndarray) -> np.ndarray:
    """Later layers see an error relative to the token's state, which in an attention sink is hundreds of times more."""
    sizes = np.sqrt(np.einsum("ij,ij->i", state, state) / state.shape[1])
    return np.where(sizes > 1e-6, 1 / (sizes + 1e-12), 0)


def _finite(state: np.ndarray, stage: Stage) -> np.ndarray:
    if not np.isfinite(state).all():
        damaged = (w.name for w in stage.weights if w.size < 1 << 24 and not np.isfinite(w.floats()).all())
        cause = next((f"The tensor {name} holds" for name in damaged), f"{stage.name.capitalize()} computes")
        raise SkerryError(f"{cause} NaN or infinite values, so the checkpoint is damaged. Download or export it again.")
    return state


def _without_logits(stage: Stage) -> Stage:
    """The head's inputs are all that is wanted of it, and one of its rows is enough to show them."""
    if not stage.is_head:
        return stage
    head = stage.decoder.head
    weight = head.projection.weight
    row = replace(weight, shape=(1, weight.shape[-1]), parts=(picked_rows(weight.parts[0], np.arange(1)),))
    return replace(stage, decoder=replace(stage.decoder, head=replace(head, projection=Linear(row))))


def _in_memory(weight: Weight, format: Format, pool: Executor, threads: int) -> Weight:
    rows, first = np.empty((weight.size // weight.shape[-1], row_bytes(format, weight.shape[-1])), np.uint8), 0
    for piece in pool.map(Piece.encode, cut(weight, format, threads)):
        rows[first : first + len(piece)] = piece
        first += len(piece)
    part = weight.parts[0]
    return replace(weight, parts=(Derived(part.name, part.path, format, weight.shape, lambda *run: rows[slice(*run)]),))
