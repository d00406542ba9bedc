"""Tokens a second, through the calls that users make."""

import itertools
import random
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from typing import Literal

from skerry.api.measuring.profiling import Profile, Profiler
from skerry.api.model import Model
from skerry.backends.cpu.ceilings import Ceilings, measure_ceilings
from skerry.cache.layout import PAGE_TOKENS, pages_for
from skerry.engine import Generation
from skerry.engine.arguments import whole_number
from skerry.errors import SkerryError
from skerry.progress import counted, progress_bar

_WARM_UP_TOKENS = 8
# So hot that answers are random ids too. A model that repeated one token would keep its experts in the CPU's caches.
_TEMPERATURE = 1000.0


@dataclass(frozen=True)
class Workload:
    kind: Literal["prompt", "generate"]
    tokens: int  # that are timed, in each sequence
    depth: int = 0  # tokens in each sequence's cache before generating
    batch: int = 1

    @property
    def length(self) -> int:
        """Of each sequence at its end. Streams in a batch get tokens to spare, so that all are in every timed step."""
        if self.kind == "prompt":
            return self.tokens + 1
        return max(self.depth, 1) + 1 + self.tokens + (Generation.lookahead if self.batch > 1 else 0)


@dataclass(frozen=True)
class Timing(Workload):
    tokens_per_second: float = 0.0  # the median, over all sequences together
    samples: tuple[float, ...] = ()
    profile: Profile | None = None  # of one more timing


@dataclass(frozen=True)
class Benchmark:
    device: str
    threads: int
    timings: list[Timing]
    ceilings: Ceilings | None = None  # with profiles


def plan_workloads(
    prompt: Sequence[int], generate: Sequence[int], depth: Sequence[int], batch: Sequence[int]
) -> list[Workload]:
    """Each prompt length, then generation at each length, depth and batch. A length of 0 leaves its kind out."""
    for name, values, least in (
        ("prompt", prompt, 0),
        ("generate", generate, 0),
        ("depth", depth, 0),
        ("batch", batch, 1),
    ):
        for value in values:
            whole_number(name, value, least)
    workloads = [Workload("prompt", tokens) for tokens in prompt if tokens]
    workloads += [Workload("generate", *shape) for shape in itertools.product(generate, depth, batch) if shape[0]]
    if not workloads:
        raise SkerryError("There is nothing to time. Give --prompt or --generate a length above 0.")
    return workloads


def benchmark(
    model: Model, workloads: Sequence[Workload], repeats: int = 3, progress: bool = True, profile: bool = False
) -> Benchmark:
    """Decoding is timed without speculation."""
    whole_number("repeats", repeats, 1)
    for workload in workloads:
        _check_fit(model, workload)
    profiler = model.profiler() if profile else None
    ceilings = measure_ceilings(model.threads) if profile else None
    timings = []
    description = f"Timing {counted(len(workloads), 'workload')}, {counted(repeats, 'time')} each"
    with progress_bar(description, len(workloads) * repeats, progress) as advance:
        for workload in workloads:
            warm_up(model, workload)
            samples = []
            for seed in range(repeats):
                samples.append(tokens_per_second(model, workload, seed))
                advance(1)
            found = None
            if profiler and ceilings:
                tokens_per_second(model, workload, repeats, profiler)
                found = profiler.profile(ceilings)
            shape = (workload.kind, workload.tokens, workload.depth, workload.batch)
            timings.append(Timing(*shape, statistics.median(samples), tuple(samples), found))
    return Benchmark(model.device, model.threads, timings, ceilings)


def warm_up(model: Model, workload: Workload) -> None:
    most = 512 if workload.kind == "prompt" else _WARM_UP_TOKENS
    tokens_per_second(model, Workload(workload.kind, min(workload.tokens, most), batch=workload.batch), seed=2**32)


def tokens_per_second(
    model: Model, workload: Workload, seed: int = 0, profiler: Profiler | None = None, reuse_prefix: bool = False
) -> float:
    """One timing, on random ids. It includes sampling and decoding to text, and uses no drafts."""
    rng = random.Random(seed)
    given = workload.tokens if workload.kind == "prompt" else max(workload.depth, 1)
    with ExitStack() as open_streams:
        streams = [
            model.stream(
                rng.choices(range(model.vocabulary), k=given),
                max_tokens=workload.length - given,
                temperature=_TEMPERATURE,
                top_k=0,
                top_p=1,
                min_p=0,
                seed=rng.getrandbits(32),
                ignore_eos=True,
                reuse_prefix=reuse_prefix,
                speculate=False,
            )
            for _ in range(workload.batch)
        ]
        rounds = zip(*(open_streams.enter_context(closing(stream)) for stream in streams), strict=True)
        if workload.kind == "generate":
            next(rounds)
        with profiler.watching() if profiler else nullcontext():
            started = time.perf_counter()
            for _ in range(workload.tokens if workload.kind == "generate" else 1):
                next(rounds)
            return workload.batch * workload.tokens / (time.perf_counter() - started)


def check_length(workload: Workload, context: int) -> None:
    if workload.length > context:
        raise SkerryError(
            f"Timing this needs a context of {workload.length} tokens, and the model's is {context}. "
            "Give a smaller --prompt, --generate or --depth."
        )


def _check_fit(model: Model, workload: Workload) -> None:
    check_length(workload, model.context)
    if 0 < model.state_slots < workload.batch:
        raise SkerryError(
            f"Timing this needs the recurrent state of {workload.batch} sequences, and the model has room for "
            f"{model.state_slots}. Give a smaller --batch."
        )
    needed = workload.batch * pages_for(workload.length) * PAGE_TOKENS
    if needed > model.cache_tokens:
        raise SkerryError(
            f"Timing this needs a cache of {needed} tokens, and the model's holds {model.cache_tokens}. "
            "Give a smaller --batch or --depth."
        )
