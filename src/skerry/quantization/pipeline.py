"""The work that needs calibration: calibrate, choose the formats, round, tune and measure."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from skerry.formats import FloatFormat
from skerry.progress import progress_bar
from skerry.quantization.allocation import Budget, estimate_losses
from skerry.quantization.calibration import Samples, Statistics, calibrated, draw_samples
from skerry.quantization.exports import Output, Plan, Recipe
from skerry.quantization.keeping import digest
from skerry.quantization.matrices import Knowledge
from skerry.quantization.measuring import measure
from skerry.quantization.method import Method, Quantized, uncalibrated
from skerry.quantization.stage_rounding import formats_of, round_stage
from skerry.quantization.stages import stages_of
from skerry.quantization.work import Work, work_beside
from skerry.text import load_text
from skerry.weights import Weight

_PROBING_TOKENS = 4096  # where calibration is only for choosing formats


@contextmanager
def quantized(output: Output, method: Method, threads: int, progress: bool) -> Iterator[Quantized]:
    """The weights can be read until the context ends. If it ends in an error, they are kept for the next run."""
    model, is_fast = output.model, method.effort == "fast"
    importance: dict[Weight, np.ndarray] = {}
    text = None if importance else method.calibration
    tokens = min(method.calibration_tokens, _PROBING_TOKENS) if importance or is_fast else method.calibration_tokens
    samples = draw_samples(model.decoder, load_text(model.checkpoint), text, tokens, method.seed)
    source = "importance matrix" if importance else "the user's text" if text else "Skerry's text"
    settings: dict[str, str | int] = {
        "effort": method.effort,
        "calibration": source,
        "calibration_tokens": samples.tokens,
    }
    recipe = Recipe(output.request.scheme if method.size is None else None, {**settings, "seed": method.seed})
    budget = None if method.size is None else Budget(output, method.rules, recipe, method.size)
    plan = output.plan(method.rules)
    size = method.size or output.size(plan, recipe)
    with ExitStack() as held:
        held.enter_context(threadpool_limits(1))  # sums then have one order, and the pool has the cores to itself
        pool = ThreadPoolExecutor(threads, "skerry-quantize")
        held.callback(pool.shutdown, cancel_futures=True)
        statistics = held.enter_context(calibrated(model, samples, pool, threads, progress))
        run = _Run(output, samples, _knowledge(output, statistics, importance or {}), pool, threads, progress)
        if budget:
            with run.stages_bar("Choosing formats") as advance:
                losses = estimate_losses(model.decoder, budget.candidates, run.known, not is_fast, pool, advance)
            plan = budget.solve(losses)
        chosen = frozenset(budget.candidates if budget else ())
        if is_fast:
            yield uncalibrated(output, plan, recipe, chosen)
            return
        given = hashlib.sha256(b"".join(values.tobytes() for values in run.known.importance.values())).hexdigest()
        identity = statistics.folder.name, output.request.format, given
        work = held.enter_context(work_beside(output.request.path, identity, progress))
        work.check_room(2 * size)
        weights = run.round(plan, work)
        if method.effort == "tuned":
            weights = run.tune(weights, work, method)
        with run.stages_bar("Measuring the divergence") as advance:
            divergence = measure(model.decoder, weights, samples.held_out, threads, advance)
        yield Quantized(plan, weights, recipe, divergence, chosen)


def _knowledge(output: Output, statistics: Statistics, importance: Mapping[Weight, np.ndarray]) -> Knowledge:
    model = output.model
    orders = {w: model.gguf_columns(w) for w in model.decoder.weights if output.request.format == "gguf"}
    columns = {weight: order for weight, order in orders.items() if order is not None}
    return Knowledge(statistics, importance, columns, {}, {})


@dataclass(frozen=True)
class _Run:
    output: Output
    samples: Samples
    known: Knowledge
    pool: Executor
    threads: int
    progress: bool

    def stages_bar(self, title: str) -> AbstractContextManager[Callable[[int], None]]:
        return progress_bar(title, len(stages_of(self.output.model.decoder)), self.progress)

    def round(self, plan: Plan, work: Work) -> dict[Weight, Weight]:
        model, rounded = self.output.model, {}
        with self.stages_bar("Rounding") as advance:
            for stage in stages_of(model.decoder):
                with self.known.of(stage) as matrices:
                    lossy = [w for w in stage.weights if matrices.moments.site(w) and _loses(w, plan)]
                    formats = {weight: formats_of(matrices, weight, plan[weight]) for weight in lossy}
                    wanted = {weight: plan[weight] for weight in lossy if not work.has(weight, formats[weight])}
                    for weight, pieces in round_stage(matrices, wanted, self.pool):
                        work.keep(weight, formats[weight], pieces)
                for weight in lossy:
                    kept = work.kept(weight, formats[weight])
                    rounded[weight] = model.from_gguf_columns(weight, kept) if weight in self.known.columns else kept
                advance(1)
        return {weight: rounded.get(weight) or self.output.encoded(weight, format) for weight, format in plan.items()}

    def tune(self, weights: Mapping[Weight, Weight], work: Work, method: Method) -> dict[Weight, Weight]:
        from skerry.quantization.tuning import STEPS, tune

        decoder, samples = self.output.model.decoder, self.samples
        tuned = work.subfolder(f"tuned-{digest([(weight.name, weight.format.name) for weight in weights.values()])}")

        def keep(weight: Weight, rows: np.ndarray) -> Weight:
            return tuned.keep(weight, [part.format for part in weights[weight].parts], [rows])

        # The held-out text is for the final figure alone, so tuning judges itself on some of the rest.
        judged = max(min(len(samples.held_out), len(samples.training) // 4), 1)
        training, judges = samples.training[:-judged] or samples.training, samples.training[-judged:]
        with progress_bar("Tuning", STEPS * len(decoder.blocks), self.progress) as advance:
            return tune(
                decoder,
                weights,
                training,
                judges,
                keep,
                tuned.folder,
                method.devices,
                self.threads,
                STEPS,
                method.seed,
                advance,
            )


def _loses(weight: Weight, plan: Plan) -> bool:
    """Floats are as near as they can be, and a weight that is stored as planned is copied."""
    planned = plan[weight]
    return not isinstance(planned, FloatFormat) and any(part.format != planned for part in weight.parts)
