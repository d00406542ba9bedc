"""Rounding a model's stages as Ray tasks. A node is sent a stage's statistics, and sends back the stored rows."""

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray

from skerry.cluster.copies import Original, pack, unpack
from skerry.cluster.nodes import NO_NODES, blaming, in_words, live_nodes, placed_on
from skerry.cluster.splitting import Node
from skerry.errors import SkerryError
from skerry.machine import default_threads
from skerry.models import Model
from skerry.quantization.calibration.archives import read_archive
from skerry.quantization.calibration.gathering import moments_path
from skerry.quantization.calibration.knowledge import Knowledge, Matrices
from skerry.quantization.calibration.moments import Moments
from skerry.quantization.calibration.smoothing import Smoothing
from skerry.quantization.exports import Plan
from skerry.quantization.rounding.stage import Rounded, round_stage
from skerry.quantization.stages import Stage, working
from skerry.weights import Weight

_RETRIES = 5  # of a stage whose node or process was lost
_LOOK_SECONDS = 1
_KEPT = "The layers that are rounded are kept, and the same command carries on from them."


@dataclass(frozen=True)
class ClusterRounder:
    """A `quantization.rounding.stage.Rounder`, for use while there is a `Connection`. `threads` is for each node."""

    original: Original
    model: Model
    threads: int | None

    def check_nodes(self) -> None:
        """So that one that cannot help is named before the hours of calibration, and not after them."""
        if not (nodes := live_nodes()):
            raise SkerryError(NO_NODES)
        task = ray.remote(num_cpus=0, max_retries=0)(_check)
        for node, check in [(n, task.options(scheduling_strategy=placed_on(n)).remote(self.original)) for n in nodes]:
            with blaming(node):
                ray.get(check)

    def __call__(self, known: Knowledge, wanted: Sequence[tuple[Stage, Plan]]) -> Rounded:
        """Each node has one stage at a time. If it is lost, Ray runs that stage on another."""
        waiting, running = deque(wanted), dict[Any, tuple[Node, Stage, Plan]]()
        try:
            while waiting or running:
                if not (nodes := live_nodes()):
                    raise SkerryError(f"{NO_NODES} {_KEPT}")
                busy = {node.id for node, _, _ in running.values()}
                for node in nodes:
                    if waiting and node.id not in busy:
                        stage, plan = waiting.popleft()
                        running[self._submit(node, known, stage, plan)] = node, stage, plan
                for task in ray.wait(list(running), timeout=_LOOK_SECONDS)[0]:
                    _, stage, plan = running.pop(task)
                    rows = _result(task, stage)
                    yield ((weight, rows[weight.gguf_name]) for weight in plan)
        finally:
            for task in running:
                with suppress(ray.exceptions.RayError):
                    ray.cancel(task, force=True)

    def _submit(self, node: Node, known: Knowledge, stage: Stage, plan: Plan) -> Any:
        def own(values: Mapping[Weight, Any]) -> dict[Weight, Any]:
            return {weight: values[weight] for weight in plan if weight in values}

        smoothing = Smoothing(own(known.smoothing.weights), own(known.smoothing.factors))
        known = Knowledge(known.statistics, own(known.importance), own(known.columns), smoothing)
        moments = np.asarray(np.memmap(moments_path(known.statistics.folder, stage), mode="r"))
        task = ray.remote(num_cpus=1, max_retries=_RETRIES)(_round).options(scheduling_strategy=placed_on(node, True))
        parcel = pack((known, stage, dict(plan)), self.model)
        return task.remote(self.original, parcel, moments, self.threads)


def _result(task: Any, stage: Stage) -> dict[str, list[np.ndarray]]:
    try:
        rows: dict[str, list[np.ndarray]] = ray.get(task)
        return rows
    except ray.exceptions.RayTaskError as error:
        raise SkerryError(f"{in_words(error.cause)} {_KEPT}") from None
    except ray.exceptions.RayError as error:
        raise SkerryError(
            f"The cluster lost {stage.name} again and again ({type(error).__name__}). "
            f"Check that its nodes have memory and disk to spare. {_KEPT}"
        ) from None


def _check(original: Original) -> None:
    original.open_copy()


def _round(original: Original, parcel: bytes, moments: np.ndarray, threads: int | None) -> dict[str, list[np.ndarray]]:
    """`moments` is the stage's archive, which is read where it lies in Ray's object store."""
    here = live_nodes()[-1]
    try:
        known, stage, plan = unpack(parcel, original.open_copy())
        with (
            working(threads or min(here.cpus, default_threads()), progress=False) as workers,
            read_archive(moments_path(known.statistics.folder, stage), moments.data) as arrays,
        ):
            rounded = round_stage(Matrices(known, Moments(arrays)), plan, workers.pool)
            return {weight.gguf_name: pieces for weight, pieces in rounded}
    except Exception as error:
        raise SkerryError(f"On {here}: {in_words(error)}") from None
