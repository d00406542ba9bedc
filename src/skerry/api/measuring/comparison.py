"""`skerry eval`: one model or several on one text, with the reference computed once."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from skerry.api.inspection import inspect_opened
from skerry.api.load_options import LoadOptions, Source
from skerry.api.loading import Prepared, prepare
from skerry.api.measuring.evaluation import (
    Evaluation,
    Tally,
    Windows,
    check_request,
    choose_window,
    log_probabilities,
    read_windows,
    score,
)
from skerry.api.measuring.plotting import Point, plot_divergence
from skerry.checkpoints.atomic import writing_to
from skerry.disk_cache import cache_folder
from skerry.machine import free_memory
from skerry.progress import counted, progress_bar
from skerry.quantization.source import source_name
from skerry.user_files import readable

_SPOOL_BYTES = 4 << 30  # of the reference's predictions at a time; the models load again for each such part of the text


@dataclass(frozen=True)
class Compared:
    name: str
    weight_bytes: int
    evaluation: Evaluation


@dataclass(frozen=True)
class Comparison:
    models: list[Compared]
    reference: str | None
    text: str  # the file's name

    def plot(self, path: Source, force: bool = False) -> None:
        points = [Point(each.weight_bytes, each.evaluation.kl_divergence or 0, each.name) for each in self.models]
        subtitle = f"{self.models[0].evaluation.tokens:,} tokens of {self.text}"
        plot_divergence({"": points}, path, f"Divergence from {self.reference}", subtitle, force)


def compare(
    sources: Sequence[Source],
    text: Source,
    against: Source | None,
    options: LoadOptions,
    window: int | None = None,
    max_tokens: int | None = None,
    progress: bool = True,
) -> Comparison:
    """What `evaluate` gives for each model. Every mistake is found before any of them is quantized or loaded."""
    check_request(text, window, max_tokens)
    models = [prepare(source, options) for source in sources]
    reference = None if against is None else prepare(against, options.as_stored)
    everyone = [*models, reference] if reference else models
    plans = [inspect_opened(each.opened) for each in everyone]
    window = choose_window(min(plan.context or plan.trained_context for plan in plans), window)
    windows = read_windows(everyone, text, window, max_tokens)
    if len(models) == 1 and (reference is None or _fit_together(everyone)):
        with models[0].start() as loaded, reference.start() if reference else nullcontext() as loaded_reference:
            tallies = [score(loaded, loaded_reference, windows, progress)]
    else:
        tallies = _score_in_turn(models, reference, windows, progress)
    results = map(Compared, _names(models), (plan.weight_bytes for plan in plans), (t.result(window) for t in tallies))
    return Comparison(list(results), _names([reference])[0] if reference else None, readable(Path(text).name))


def _fit_together(models: Sequence[Prepared]) -> bool:
    """Each plan counts on all of `memory`, or on all that is free, so only small models can be loaded side by side."""
    stored = sum(weight.nbytes for model in models for weight in model.opened.stored.decoder.weights)
    return (
        all(model.opened.device.memory is None and not model.opened.cluster for model in models)
        and stored < free_memory() // 2
    )


def _score_in_turn(models: list[Prepared], against: Prepared | None, windows: Windows, progress: bool) -> list[Tally]:
    """One model is in memory at a time, and the reference's predictions wait on disk."""
    tallies, tokens = [Tally() for _ in models], sum(map(len, windows))
    description = f"Evaluating {counted(len(models), 'model')} on {tokens:,} tokens"
    with ExitStack() as stack:
        spool = stack.enter_context(closing(_Spool(against.vocabulary))) if against else None
        step = max(spool.rows // len(windows[0]), 1) if spool else len(windows)
        advance = stack.enter_context(progress_bar(description, tokens * (len(models) + bool(against)), progress))
        for start in range(0, len(windows), step):
            part = windows[start : start + step]
            if against and spool:
                spool.rewind()
                with against.start() as reference:
                    for ids in part:
                        spool.write(log_probabilities(reference, ids))
                        advance(len(ids))
            for model, tally in zip(models, tallies, strict=True):
                if spool:
                    spool.rewind()
                with model.start() as loaded:
                    for ids in part:
                        tally.add(ids, log_probabilities(loaded, ids), spool.read() if spool else None)
                        advance(len(ids))
    return tallies


def _names(models: Sequence[Prepared]) -> list[str]:
    """Each file's name, or its path if another has the same name."""
    checkpoints = [model.opened.stored.checkpoint for model in models]
    names = [source_name(checkpoint) for checkpoint in checkpoints]
    paths = [readable(str(checkpoint.path)) for checkpoint in checkpoints]
    return [name if names.count(name) == 1 else path for name, path in zip(names, paths, strict=True)]


class _Spool:
    """Rows of float32 in a nameless file. It is in the cache, because the temporary folder is often in memory."""

    def __init__(self, vocabulary: int) -> None:
        self._folder, self._row_bytes = cache_folder(), 4 * vocabulary
        with writing_to(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            self.rows = min(_SPOOL_BYTES, shutil.disk_usage(self._folder).free // 2) // self._row_bytes
            self._file: IO[bytes] = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115

    def close(self) -> None:
        with writing_to(self._folder):
            self._file.close()

    def rewind(self) -> None:
        self._file.seek(0)

    def write(self, rows: Iterator[np.ndarray]) -> None:
        with writing_to(self._folder):
            self._file.writelines(row.astype(np.float32, copy=False).data for row in rows)
            self._file.flush()

    def read(self) -> Iterator[np.ndarray]:
        while True:
            yield np.frombuffer(self._file.read(self._row_bytes), np.float32)
