"""The work that needs calibration: calibrate, choose the formats, round, tune and measure."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from skerry.formats import FloatFormat, Format, GroupedScheme, format_name
from skerry.layers.rebuilding import with_weights
from skerry.models import Model
from skerry.planning.placement.usage import experts_by_block
from skerry.progress import counted, progress_bar
from skerry.quantization.allocation import Budget, estimate_losses
from skerry.quantization.calibration import Samples, calibrated, draw_samples
from skerry.quantization.calibration.importance_matrix import read_importance
from skerry.quantization.calibration.knowledge import Knowledge
from skerry.quantization.calibration.smoothing import Smoothing, smoothed
from skerry.quantization.exports import Output, Plan, Recipe
from skerry.quantization.keeping import digest
from skerry.quantization.measuring import measure
from skerry.quantization.method import Divergence, Method, Quantized, uncalibrated
from skerry.quantization.rounding.plain import is_stored_as
from skerry.quantization.rounding.stage import formats_of, round_here
from skerry.quantization.stages import Stage, stages_of
from skerry.quantization.work import Work, check_room, work_beside
from skerry.text import load_text
from skerry.weights import Weight

_PROBING_TOKENS = 8192  # where the moments are not for rounding
_FEW_TOKENS = 1024


@contextmanager
def quantized(output: Output, method: Method, threads: int, progress: bool) -> Iterator[Quantized]:
    """The weights can be read until the context ends. If it ends in an error, they are kept for the next run."""
    model, is_fast = output.model, method.effort == "fast"
    importance = _importance(model, method)
    text = None if importance else method.calibration
    tokens = min(method.calibration_tokens, _PROBING_TOKENS) if importance or is_fast else method.calibration_tokens
    samples = draw_samples(model.decoder, load_text(model.checkpoint), text, tokens, method.seed)
    source = "an importance matrix" if importance else "the user's text" if text else "Skerry's text"
    recipe = Recipe(
        output.request.scheme if method.size is None else None,
        {"effort": method.effort, "calibration": source, "calibration_tokens": samples.tokens, "seed": method.seed},
        [np.zeros(experts) for experts in experts_by_block(model.decoder).values()],  # as large as the true counts
    )
    plan = output.plan(method.rules)
    budget = None if method.size is None else Budget(output, method.rules, recipe, method.size)
    size = budget.most if budget else output.size(plan, recipe)
    budget = budget if budget and budget.candidates else None
    if not budget and (is_fast or not any(map(_loses, plan, plan.values()))):  # calibration would change nothing
        check_room(output.request.path, size)
        result = uncalibrated(output, plan, Recipe(recipe.scheme, {"effort": method.effort}))
        divergence = None if is_fast else _measured(model, result.weights, samples, threads, progress)
        yield replace(result, divergence=divergence)
        return
    check_room(output.request.path, size * (1 if is_fast else 2 if method.effort == "calibrated" else 4))
    if text and samples.tokens < min(tokens, _FEW_TOKENS):
        logging.getLogger("skerry").warning(
            f"{text} has only {counted(samples.tokens, 'token')}. A longer text, or Skerry's own, calibrates better."
        )
    with ExitStack() as held:
        held.enter_context(threadpool_limits(1, "blas"))  # sums then have one order, and the pool has the cores
        pool = ThreadPoolExecutor(threads, "skerry-quantize")
        held.callback(pool.shutdown, cancel_futures=True)
        statistics = held.enter_context(calibrated(model, samples, pool, threads, progress))
        output.check_destination()  # a run that this one waited for may have written it
        recipe = replace(recipe, expert_counts=statistics.expert_counts())
        known = Knowledge(statistics, importance, _moved_columns(output), Smoothing({}, {}))
        run = _Run(output, method, samples, known, pool, threads, progress)
        plan, chosen = (run.choose(budget), budget.candidates) if budget else (plan, {})
        if is_fast:
            yield uncalibrated(output, plan, recipe, chosen)
            return
        if narrow := {w for w, format in plan.items() if isinstance(format, GroupedScheme) and format.activations}:
            run = replace(run, known=replace(known, smoothing=smoothed(model, narrow, statistics.peaks)))
        work = held.enter_context(work_beside(output.request.path, run.identity(), progress))
        weights = run.round(plan, work)
        divergence = _measured(model, weights, samples, threads, progress)
        if method.effort == "tuned":
            tuned = run.tune(plan, weights, work)
            # Every block's own error can fall while the predictions get worse.
            if (after := _measured(model, tuned, samples, threads, progress)).kl_divergence < divergence.kl_divergence:
                weights, divergence = tuned, after
            else:
                logging.getLogger("skerry").warning("Tuning did not lower the divergence, so its changes are dropped.")
        yield Quantized(plan, weights, recipe, divergence, chosen)


def _importance(model: Model, method: Method) -> dict[Weight, np.ndarray]:
    """The file has GGUF's order of columns, whatever the output's format is."""
    found = dict((method.calibration and read_importance(method.calibration, model.decoder.weights)) or {})
    orders = {weight: model.gguf_columns(weight) for weight in found}
    return found | {
        weight: found[weight][..., order.argsort()] for weight, order in orders.items() if order is not None
    }


def _measured(
    model: Model, weights: Mapping[Weight, Weight], samples: Samples, threads: int, progress: bool
) -> Divergence:
    with progress_bar("Measuring the divergence", len(stages_of(model.decoder)), progress) as advance:
        return measure(model.decoder, weights, samples.held_out, threads, advance)


def _moved_columns(output: Output) -> dict[Weight, np.ndarray]:
    model = output.model
    orders = {weight: model.gguf_columns(weight) for weight in model.decoder.weights if output.request.format == "gguf"}
    return {weight: order for weight, order in orders.items() if order is not None}


@dataclass(frozen=True)
class _Run:
    output: Output
    method: Method
    samples: Samples
    known: Knowledge
    pool: Executor
    threads: int
    progress: bool

    def stages_bar(self, title: str) -> AbstractContextManager[Callable[[int], None]]:
        return progress_bar(title, len(stages_of(self.output.model.decoder)), self.progress)

    def identity(self) -> object:
        """All that a rounded weight depends on, but for its own format."""
        contents = hashlib.sha256()
        for values in (*self.known.importance.values(), *self.known.smoothing.factors.values()):
            contents.update(values.tobytes())
        return self.known.statistics.folder.name, self.output.request.format, contents.hexdigest()

    def choose(self, budget: Budget) -> Plan:
        decoder, feeds_back = self.output.model.decoder, self.method.effort != "fast"
        with self.stages_bar("Choosing formats") as advance:
            return budget.solve(estimate_losses(decoder, budget.candidates, self.known, feeds_back, self.pool, advance))

    def round(self, plan: Plan, work: Work) -> dict[Weight, Weight]:
        model, known, rounded = self.output.model, self.known, {}
        formats, wanted = dict[Weight, list[Format]](), list[tuple[Stage, Plan]]()
        for stage in (stages := stages_of(model.decoder)):
            with known.of(stage) as matrices:
                lossy = [w for w in stage.weights if matrices.moments.site(w) and _loses(known.source(w), plan[w])]
                formats |= {weight: formats_of(matrices, weight, plan[weight]) for weight in lossy}
            if missing := {weight: plan[weight] for weight in lossy if not work.has(weight, formats[weight])}:
                wanted.append((stage, missing))
        rounder = self.method.rounder or partial(round_here, self.pool)
        with self.stages_bar("Rounding") as advance, closing(rounder(known, wanted)) as results:
            advance(len(stages) - len(wanted))
            for result in results:
                for weight, pieces in result:
                    work.keep(weight, formats[weight], pieces)
                advance(1)
        for weight in formats:
            kept = work.kept(weight, formats[weight])
            rounded[weight] = model.from_gguf_columns(weight, kept) if weight in known.columns else kept
        return {w: rounded.get(w) or self.output.encoded(known.source(w), format) for w, format in plan.items()}

    def tune(self, plan: Plan, weights: Mapping[Weight, Weight], work: Work) -> dict[Weight, Weight]:
        from skerry.quantization.tuning import STEPS, tune

        method, texts = self.method, self.samples.for_tuning()
        decoder = with_weights(self.output.model.decoder, self.known.smoothing.weights)
        start = {self.known.source(weight): rounded for weight, rounded in weights.items()}
        work = work.subfolder(f"tuned-{digest(list(map(format_name, plan.values())))}")

        def keep(weight: Weight, rows: np.ndarray) -> Weight:
            return work.keep(weight, [part.format for part in start[weight].parts], [rows])

        with progress_bar("Tuning", STEPS * len(decoder.blocks), self.progress) as advance:
            tuned = tune(
                decoder, start, *texts, keep, work.folder, method.devices, self.threads, STEPS, method.seed, advance
            )
        return {weight: tuned[self.known.source(weight)] for weight in weights}


def _loses(weight: Weight, planned: Format | GroupedScheme) -> bool:
    """Floats are as near as they can be, and a weight that is stored as planned is copied."""
    return not isinstance(planned, FloatFormat) and not is_stored_as(weight, planned)
