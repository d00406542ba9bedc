"""Quantize a model to files."""

import logging
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from skerry.machine import default_threads
from skerry.models import Model
from skerry.progress import progress_bar
from skerry.quantization.exports import Plan, Recipe, Request, checked_request, open_output
from skerry.quantization.source import source_name


@dataclass(frozen=True)
class Summary:
    path: Path
    scheme: str
    size: int  # of all the files, in bytes
    parameters: int
    formats: Mapping[str, int]  # how many tensors took each
    seconds: float

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.size / self.parameters


def quantize_model(
    model: Model,
    out: str | os.PathLike[str],
    scheme: str | None,
    force: bool = False,
    threads: int | None = None,
    progress: bool = True,
    *,
    format: str | None = None,
    group_size: int | None = None,
    split_size: int | str | None = None,
    card: bool = False,
) -> Summary:
    """The output appears whole or not at all. It replaces another only with `force`, and never the model's own."""
    request = checked_request(out, scheme, format, group_size, split_size, card, force)
    summary = write_model(model, request, threads, progress)
    if request.format == "gguf" and (settings := model.unlike_llama_cpp):
        logging.getLogger("skerry").warning(
            f"llama.cpp does not follow this model's {', '.join(settings)}, so its results will differ from Skerry's."
        )
    return summary


def write_model(
    model: Model, request: Request, threads: int | None, progress: bool, plan: Plan | None = None
) -> Summary:
    """As `quantize_model`, for a file that only Skerry will read. A `plan` takes the scheme's place."""
    started, output = time.monotonic(), open_output(model, request)
    recipe, plan = Recipe(None if plan else request.scheme, {"effort": "fast"}), plan or output.plan()
    weights = {weight: output.encoded(weight, format) for weight, format in plan.items()}
    parameters, title = sum(weight.size for weight in plan), f"Quantizing {source_name(model.checkpoint)}"
    with progress_bar(f"{title} to {request.scheme}", parameters, progress) as advance:
        written = output.write(weights, recipe, threads or default_threads(), advance)
    if request.card:
        output.write_card(written, recipe, {})
    return Summary(written.path, request.scheme, written.size, parameters, written.formats, time.monotonic() - started)
