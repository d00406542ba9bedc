"""Several models on one text, with one of them in memory at a time and the reference computed once."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from skerry.api.inspection import inspect_opened
from skerry.api.loading import Prepared
from skerry.api.measuring.evaluation import Evaluation, Tally, choose_window, log_probabilities, read_windows
from skerry.api.measuring.plotting import Point, plot_divergence
from skerry.api.sources import Source
from skerry.checkpoints.atomic import writing_to
from skerry.disk_cache import cache_folder
from skerry.machine import free_memory
from skerry.progress import counted, progress_bar
from skerry.quantization.source import source_name

_SPOOL_BYTES = 4 << 30  # of the reference's predictions at a time; the models load again for each such part of the text


@dataclass(frozen=True)
class Compared:
    name: str
    weight_bytes: int
    evaluation: Evaluation


def compare(
    models: Sequence[Prepared],
    text: Source,
    against: Prepared | None = None,
    window: int | None = None,
    max_tokens: int | None = None,
    progress: bool = True,
) -> list[Compared]:
    """What `evaluate` gives for each model."""
    everyone = [*models, against] if against else models
    window = choose_window(everyone, window)
    windows = read_windows(everyone, text, window, max_tokens)
    sizes = [inspect_opened(model.opened).weight_bytes for model in models]
    tallies, tokens = [Tally() for _ in models], sum(map(len, windows))
    description = f"Evaluating {counted(len(models), 'model')} on {tokens:,} tokens"
    with ExitStack() as stack:
        spool = stack.enter_context(_Spool(against.vocabulary)) if against else None
        step = max(spool.rows // window, 1) if spool else len(windows)
        advance = stack.enter_context(progress_bar(description, tokens * len(everyone), progress))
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
    return list(map(Compared, _names(models), sizes, (tally.result(window) for tally in tallies)))


def fit_together(*models: Prepared) -> bool:
    """Each plan counts on all of `memory`, or on all that is free, so only small models can be loaded side by side."""
    stored = sum(weight.nbytes for model in models for weight in model.opened.stored.decoder.weights)
    return (
        all(model.opened.device.memory is None and not model.opened.cluster for model in models)
        and stored < free_memory() // 2
    )


def plot_comparison(results: Sequence[Compared], text: Source, against: Prepared, path: Path, force: bool) -> None:
    points = [Point(each.weight_bytes, each.evaluation.kl_divergence or 0, each.name) for each in results]
    title = f"Divergence from {_names([against])[0]}"
    text_name = Path(text).name.encode(errors="replace").decode()
    plot_divergence({"": points}, path, title, f"{results[0].evaluation.tokens:,} tokens of {text_name}", force)


def _names(models: Sequence[Prepared]) -> list[str]:
    """Each file's name, or its path if another has the same name."""
    checkpoints = [model.opened.stored.checkpoint for model in models]
    names = [source_name(checkpoint) for checkpoint in checkpoints]
    paths = [str(checkpoint.path).encode(errors="replace").decode() for checkpoint in checkpoints]
    return [name if names.count(name) == 1 else path for name, path in zip(names, paths, strict=True)]


class _Spool:
    """Rows of float32 in a nameless file. It is in the cache, because the temporary folder is often in memory."""

    def __init__(self, vocabulary: int) -> None:
        self._folder, self._row_bytes = cache_folder(), 4 * vocabulary
        with writing_to(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            self.rows = min(_SPOOL_BYTES, shutil.disk_usage(self._folder).free // 2) // self._row_bytes
            self._file: IO[bytes] = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115

    def __enter__(self) -> "_Spool":
        return self

    def __exit__(self, *exception: object) -> None:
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
