"""The calibration run: every sample through one stage after another, with the moments written as it goes."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from itertools import repeat
from pathlib import Path

import numpy as np

from skerry.errors import SkerryError
from skerry.layers.decoder import Decoder
from skerry.ops import Linear
from skerry.quantization.calibration.archives import read_archive, write_archive
from skerry.quantization.calibration.moments import MomentSums
from skerry.quantization.calibration.quick import QuickWeights
from skerry.quantization.calibration.samples import Samples
from skerry.quantization.stages import Stage, Workers, stages_of, steps_of
from skerry.weights import picked_rows

_CARRIED = "carried-states.npz"  # what the next stage starts from


def moments_path(folder: Path, stage: Stage) -> Path:
    return folder / f"moments-{stage.index}.npz"


def gather(decoder: Decoder, samples: Samples, folder: Path, workers: Workers, title: str) -> None:
    """Carries on from whatever stage `folder` has reached."""
    steps, quick = steps_of([*samples.training, *samples.openings]), QuickWeights(decoder, workers)
    carried, done = folder / _CARRIED, 0
    if carried.exists():
        with read_archive(carried) as arrays:
            done = int(arrays["done"])

    def learn(stage: Stage) -> Generator[tuple[str, np.ndarray], None, None]:
        """Yields what the next stage starts from. The states of all the tokens are never in memory together."""
        sums = MomentSums(workers.pool)
        with (
            closing(_states_before(stage, carried, len(steps))) as states,
            _without_logits(stage).running(quick.of(stage), workers.threads, sums.watch) as run,
        ):
            for index, (step, before) in enumerate(zip(steps, states, strict=True)):
                state = _finite(run(step, before), stage)
                sums.end_step(np.ones(len(state), np.float32) if stage.is_head else _importance(state))
                yield f"state/{index}", state
        write_archive(moments_path(folder, stage), sums.stored())
        yield "done", np.array(stage.index + 1)

    with workers.stages_bar(title, decoder) as advance:
        advance(done)
        for stage in stages_of(decoder)[done:]:
            with closing(learn(stage)) as arrays_after:
                write_archive(carried, arrays_after)
            advance(1)
    carried.unlink()


def _states_before(stage: Stage, carried: Path, steps: int) -> Generator[np.ndarray | None, None, None]:
    if not stage.index:
        yield from repeat(None, steps)
        return
    with read_archive(carried) as arrays:
        yield from (arrays[f"state/{index}"] for index in range(steps))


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
