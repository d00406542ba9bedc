"""Quantize a model to a GGUF file."""

import logging
import os
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from skerry.checkpoints.atomic import check_destination
from skerry.errors import SkerryError
from skerry.machine import default_threads
from skerry.models import Model
from skerry.planning import gguf_formats, plan_formats
from skerry.progress import progress_bar
from skerry.quantization.source import source_files, source_name
from skerry.rules import scheme_named


@dataclass(frozen=True)
class Summary:
    path: Path
    scheme: str
    size: int  # of the file, in bytes
    parameters: int
    formats: Mapping[str, int]  # how many tensors took each
    seconds: float

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.size / self.parameters


def quantize_model(
    model: Model,
    out: str | os.PathLike[str],
    scheme: str,
    force: bool = False,
    threads: int | None = None,
    progress: bool = True,
) -> Summary:
    """The file appears whole or not at all. It replaces another only with `force`, and never one of the model's own."""
    summary = write_model(model, out, scheme, force, threads, progress)
    if settings := model.unlike_llama_cpp:
        logging.getLogger("skerry").warning(
            f"llama.cpp does not follow this model's {', '.join(settings)}, so its results will differ from Skerry's."
        )
    return summary


def write_model(
    model: Model, out: str | os.PathLike[str], scheme: str, force: bool, threads: int | None, progress: bool
) -> Summary:
    """As `quantize_model`, for a file that only Skerry will read."""
    from skerry.quantization.writing import write_quantized  # brings gguf and LLVM, which a cache hit does without

    started, path, scheme = time.monotonic(), Path(out).expanduser(), scheme_named(scheme)
    _refuse_own_source(model, path)
    check_destination(path, force)
    plan = gguf_formats(plan_formats(model, scheme))
    parameters = sum(weight.size for weight in plan)
    with progress_bar(f"Quantizing {source_name(model.checkpoint)} to {scheme}", parameters, progress) as advance:
        write_quantized(model, path, scheme, plan, force, threads or default_threads(), advance)
    formats = dict(Counter(format.name for format in plan.values()).most_common())
    return Summary(path, scheme, path.stat().st_size, parameters, formats, time.monotonic() - started)


def _refuse_own_source(model: Model, out: Path) -> None:
    if os.path.exists(out) and any(out.samefile(source) for source in source_files(model.checkpoint)):  # noqa: PTH110
        raise SkerryError(f"{out} is a file of the model that is being quantized. Choose another output path.")
