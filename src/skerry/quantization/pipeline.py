"""The steps that need text, in order: calibrate, choose the formats, round, tune and measure."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from skerry.disk_cache import digest
from skerry.errors import SkerryError
from skerry.formats import GroupedScheme, format_name
from skerry.layers.rebuilding import with_weights
from skerry.planning.placement.usage import experts_by_block
from skerry.progress import counted, progress_bar
from skerry.quantization.allocation import Budget, estimate_losses
from skerry.quantization.calibration import Sequences, calibrated, draw_samples
from skerry.quantization.calibration.importance_matrix import importance_for
from skerry.quantization.calibration.knowledge import Knowledge
from skerry.quantization.calibration.smoothing import Smoothing, smoothed
from skerry.quantization.exports import Output, Recipe
from skerry.quantization.footprint import check_memory, disk_needed
from skerry.quantization.measuring import measure
from skerry.quantization.method import Method, Quantized
from skerry.quantization.rounding.plain import loses
from skerry.quantization.rounding.stage import round_here, round_model
from skerry.quantization.stages import Workers, working
from skerry.quantization.work import Work, check_room, work_beside
from skerry.text import load_text
from skerry.weights import Weight

_BRIEF_TOKENS = 8192  # where the moments are not for rounding
_FEW_TOKENS = 1024


@contextmanager
def quantized(output: Output, method: Method, threads: int, progress: bool) -> Iterator[Quantized]:
    """The weights can be read until the context ends. If it ends in an error, they are kept for the next run."""
    with working(threads, progress) as workers, ExitStack() as held:
        run = _Run(output, method, workers, held)
        run.check()
        if run.allocates or run.rounds:
            run.calibrate()
        if run.allocates:
            run.allocate()
        if run.rounds:
            run.round()
        if run.tunes:
            run.tune()
        yield run.result()


class _Run:
    """Each step improves the plan or the weights. What a step holds on disk lasts as long as `held`."""

    known: Knowledge  # from `calibrate`
    work: Work  # from `round`

    def __init__(self, output: Output, method: Method, workers: Workers, held: ExitStack) -> None:
        self.output, self.method, self.workers, self.held = output, method, workers, held
        model = self.model = output.model
        self.importance = importance_for(model, method.calibration) if method.calibration else {}
        self.text = None if self.importance else method.calibration
        self.is_brief = bool(self.importance) or method.effort == "fast"
        tokens = min(method.calibration_tokens, _BRIEF_TOKENS) if self.is_brief else method.calibration_tokens
        self.samples = draw_samples(model.decoder, load_text(model.checkpoint), self.text, tokens, method.seed)

        self.plan = output.plan(method.rules)
        self.weights: dict[Weight, Weight] = {}  # the others are rounded plainly, as they are written
        self.recipe = Recipe(output.request.scheme if method.size is None else None, {"effort": method.effort})
        self.budget = None if method.size is None else Budget(output, method.rules, self._full_recipe(), method.size)
        self.allocates = bool(self.budget and self.budget.candidates)
        self.rounds = method.effort != "fast" and (self.allocates or any(map(loses, self.plan, self.plan.values())))
        self.tunes = self.rounds and method.effort == "tuned"

    def check(self) -> None:
        """Whatever would stop the run is said before its hours of work."""
        decoder, tuned_tokens = self.model.decoder, self.samples.tokens if self.tunes else 0
        if self.tunes and not self.samples.for_tuning()[0]:
            raise SkerryError("Tuning needs text to learn from and text to hold out. Give a longer calibration text.")
        size = self.budget.most if self.budget else self.output.size(self.plan, self._full_recipe())
        check_room(self.output.request.path, disk_needed(decoder, size, self.rounds, tuned_tokens))
        if self.allocates or self.rounds:
            check_memory(decoder, tuned_tokens, self.method.devices)

    def calibrate(self) -> None:
        model, samples = self.model, self.samples
        if self.text and samples.tokens < min(self.method.calibration_tokens, _FEW_TOKENS):
            logging.getLogger("skerry").warning(
                f"{self.text} has only {counted(samples.tokens, 'token')}. A longer text, or Skerry's own, calibrates "
                "better."
            )
        statistics = self.held.enter_context(calibrated(model, samples, self.workers, self.is_brief, self.allocates))
        self.output.check_destination()  # a run that this one waited for may have written it
        self.recipe = replace(self._full_recipe(), expert_counts=statistics.expert_counts())
        self.known = Knowledge(statistics, self.importance, self.output.moved_columns(), Smoothing({}, {}))

    def allocate(self) -> None:
        assert self.budget
        losses = estimate_losses(self.model.decoder, self.budget.candidates, self.known, self.rounds, self.workers)
        self.plan = self.budget.solve(losses)

    def round(self) -> None:
        narrow = {w: each for w, each in self.plan.items() if isinstance(each, GroupedScheme) and each.activations}
        if narrow:
            static = {weight for weight, scheme in narrow.items() if scheme.activations == "static"}
            smoothing = smoothed(self.model, self.known.statistics.peaks(narrow), static)
            self.known = replace(self.known, smoothing=smoothing)
        self.work = self.held.enter_context(
            work_beside(self.output.request.path, self._identity(), self.workers.progress)
        )
        rounder = self.method.rounder or partial(round_here, self.workers.pool)
        with self.workers.stages_bar("Rounding", self.model.decoder) as advance:
            rounded = round_model(self.model, self.plan, self.known, self.work, rounder, advance)
        self.weights = {
            weight: rounded.get(weight) or self.output.encoded(self.known.source(weight), format)
            for weight, format in self.plan.items()
        }

    def tune(self) -> None:
        """Every block's own error can fall while the predictions get worse, so the whole is judged too.

        That is not done on the held-out text, since choosing by it would flatter the closing figure.
        """
        learnt, judged = self.samples.for_tuning()
        tuned = self._tuned(learnt, judged)
        before, after = measure(self.model.decoder, [self.weights, tuned], judged, self.workers, "Judging the tuning")
        if after.kl_divergence < before.kl_divergence:
            self.weights = tuned
        else:
            logging.getLogger("skerry").warning("Tuning did not lower the divergence, so its changes are dropped.")

    def result(self) -> Quantized:
        weights, divergence = self.weights or self.output.encoded_plan(self.plan), None
        if self.method.effort != "fast":
            title = "Measuring the divergence"
            (divergence,) = measure(self.model.decoder, [weights], self.samples.held_out, self.workers, title)
        return Quantized(self.plan, weights, self.recipe, divergence, self.budget.candidates if self.budget else ())

    def _full_recipe(self) -> Recipe:
        """That of a calibrated output. Its experts' counts are zeros, which take the same room as the true ones."""
        source = "an importance matrix" if self.importance else "the user's text" if self.text else "Skerry's text"
        settings: dict[str, str | int] = {
            "effort": self.method.effort,
            "calibration": source,
            "calibration_tokens": self.samples.tokens,
            "seed": self.method.seed,
        }
        counts = [np.zeros(experts) for experts in experts_by_block(self.model.decoder).values()]
        return Recipe(self.recipe.scheme, settings, counts)

    def _identity(self) -> object:
        """All that a rounded weight depends on, but for its own format."""
        contents = hashlib.sha256()
        for values in (*self.importance.values(), *self.known.smoothing.factors.values()):
            contents.update(values.tobytes())
        return self.known.statistics.folder.name, self.output.request.format, contents.hexdigest()

    def _tuned(self, learnt: Sequences, judged: Sequences) -> dict[Weight, Weight]:
        from skerry.quantization.tuning import STEPS, tune

        devices, seed, source = self.method.devices, self.method.seed, self.known.source
        decoder = with_weights(self.model.decoder, self.known.smoothing.weights)
        start = {source(weight): rounded for weight, rounded in self.weights.items()}
        work = self.work.subfolder(f"tuned-{digest(list(map(format_name, self.plan.values())))}")

        def keep(weight: Weight, rows: np.ndarray) -> Weight:
            return work.keep(weight, start[weight].format, [rows])

        with progress_bar("Tuning", STEPS * len(decoder.blocks), self.workers.progress) as advance:
            threads = self.workers.threads
            tuned = tune(decoder, start, learnt, judged, keep, work.folder, devices, threads, STEPS, seed, advance)
        return {weight: tuned[source(weight)] for weight in self.weights}
