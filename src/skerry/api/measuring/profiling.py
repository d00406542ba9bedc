"""Where a workload's time goes, beside the least that this machine's ceilings allow."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from skerry.backends.cpu.ceilings import Ceilings
from skerry.backends.cpu.clock import StageClock, StageTotals, Work
from skerry.engine import Engine
from skerry.errors import SkerryError

ONLY_THE_CPU = "--profile times the CPU's own kernels. Give --device cpu, and no --backend or --cluster."


@dataclass(frozen=True)
class Operation:
    """Its figures are for the mean step."""

    name: str
    seconds: float
    limit_seconds: float | None = None  # the longer of the times to read its bytes and to do its multiply-adds
    bytes: float = 0
    multiply_adds: float = 0
    barriers: float = 0
    stages: list["Operation"] = field(default_factory=list)


@dataclass(frozen=True)
class Profile:
    steps: int
    step_seconds: float
    barriers_per_step: float
    barriers_per_token: float
    serial_share: float  # of the time: Python, and stages of one item, which more threads cannot shorten
    operations: list[Operation]


class Profiler:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        if not hasattr(engine.check_open(), "start_clock"):
            raise SkerryError(ONLY_THE_CPU)

    @contextmanager
    def watching(self) -> Iterator[None]:
        engine = self._engine
        before, choosing = engine.statistics(), (engine.chooser.seconds, engine.chooser.shared_seconds)
        clock: StageClock = engine.check_open().start_clock()  # type: ignore[attr-defined]
        started = time.perf_counter()
        try:
            yield
        finally:
            self._seconds = time.perf_counter() - started - clock.counting_seconds
            self._stages = engine.check_open().stop_clock()  # type: ignore[attr-defined]
        after = engine.statistics()
        self._steps, self._tokens = after.steps - before.steps, after.computed_tokens - before.computed_tokens
        self._sampling = engine.chooser.seconds - choosing[0]
        self._shared_sampling = engine.chooser.shared_seconds - choosing[1]

    def profile(self, ceilings: Ceilings) -> Profile:
        """Of what it last watched."""
        steps, stages, members = self._steps, self._stages, defaultdict(list)
        for stage in sorted(stages, key=lambda stage: -stage.seconds):
            members[stage.operation].append(_mean(stage, steps, ceilings))
        operations = sorted((_sum(name, own) for name, own in members.items()), key=lambda each: -each.seconds)
        python = self._seconds - self._sampling - sum(stage.seconds for stage in stages)
        operations += [Operation("sampling", self._sampling / steps), Operation("Python between steps", python / steps)]
        barriers = sum(stage.barriers for stage in stages)
        serial = python + self._sampling - self._shared_sampling + sum(stage.serial_seconds for stage in stages)
        return Profile(
            steps, self._seconds / steps, barriers / steps, barriers / self._tokens, serial / self._seconds, operations
        )


def _mean(stage: StageTotals, steps: int, ceilings: Ceilings) -> Operation:
    work = Work(*(amount / steps for amount in stage.work))
    multiplying = (
        work.byte_multiply_adds / ceilings.multiply_adds_per_second
        + work.float_multiply_adds / ceilings.float_multiply_adds_per_second
    )
    limit = max(work.bytes / ceilings.memory_bytes_per_second, multiplying)
    products = work.byte_multiply_adds + work.float_multiply_adds
    return Operation(stage.name, stage.seconds / steps, limit, work.bytes, products, stage.barriers / steps)


def _sum(name: str, stages: Sequence[Operation]) -> Operation:
    figures = [(s.seconds, s.limit_seconds, s.bytes, s.multiply_adds, s.barriers) for s in stages]
    seconds, limit, size, products, barriers = map(sum, zip(*figures, strict=True))
    return Operation(name, seconds, limit, size, products, barriers, list(stages))
