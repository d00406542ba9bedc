"""Quantize a model once, and find it in the cache from then on.

Each source and plan has a folder with one GGUF file, which is named by all that went into it, and a stamp of its
size and time when it was finished. A checksum would take longer than all the rest of a start.
"""

from collections.abc import Collection, Mapping
from pathlib import Path

from skerry.disk_cache import cache_folder, digest
from skerry.disk_cache.locks import empty
from skerry.formats import F32, FloatFormat, Format
from skerry.machine import default_threads
from skerry.models import Model
from skerry.planning import gguf_formats, plan_formats
from skerry.quantization.exports import Plan, Recipe, Request, open_output
from skerry.quantization.keeping import caching, source_version, taking_turns
from skerry.quantization.method import uncalibrated
from skerry.quantization.quantize import write
from skerry.quantization.source import source_name, source_origin
from skerry.rules import scheme_named
from skerry.weights import Weight

_STAMP = "stamp"


def cached_quantization(
    model: Model,
    wanted: str | Mapping[Weight, Format],
    threads: int | None = None,
    progress: bool = True,
    only: Collection[Weight] | None = None,
) -> Path:
    """The path to open in place of the model's, for a scheme or a plan. It is the model's own if that will do.

    With `only`, the file may have holes in place of the other weights.
    """
    if isinstance(wanted, str):
        name = scheme = scheme_named(wanted)
        plan, own_plan = gguf_formats(plan_formats(model, scheme)), None
    else:
        name = f"rules-{digest([(weight.gguf_name, format.name) for weight, format in wanted.items()])}"
        scheme, plan, own_plan = "rules", dict(wanted), wanted
    if all(_will_do(weight, format, scheme) for weight, format in plan.items()):
        return model.checkpoint.path
    label = f"{source_name(model.checkpoint)[:48]}-{name}-{digest(source_origin(model.checkpoint))}"
    entry = cache_folder() / "models" / label / f"{source_version(model.checkpoint)}.gguf"
    holes = frozenset(() if only is None else (weight.gguf_name for weight in plan.keys() - set(only)))
    if holes and not _is_intact(entry):
        entry = entry.parent.with_name(f"{label}-part-{digest(sorted(holes))}") / entry.name
    if not _is_intact(entry):
        _fill(Request(entry, "gguf", scheme, holes=holes), model, own_plan, threads, progress)
    return entry


def _will_do(weight: Weight, planned: Format, scheme: str) -> bool:
    """Widening a norm, a bias, a router or another small weight to float32 would change nothing."""
    is_small = planned is F32 and (scheme != "F32" or len(weight.shape) == 1 or weight.role == "router")
    return all(part.format is planned or (is_small and isinstance(part.format, FloatFormat)) for part in weight.parts)


def _stamp(entry: Path) -> bytes:
    status = entry.stat()
    return f"{entry.name} {status.st_size} {status.st_mtime_ns}".encode()


def _is_intact(entry: Path) -> bool:
    try:
        return entry.with_name(_STAMP).read_bytes() == _stamp(entry)
    except OSError:
        return False


def _fill(request: Request, model: Model, plan: Plan | None, threads: int | None, progress: bool) -> None:
    entry, scheme = request.path, request.scheme
    with caching("the quantized model"), taking_turns(entry.parent, progress):
        if _is_intact(entry):
            return
        empty(entry.parent)  # of what is superseded, damaged, or left by a run that was killed
        output = open_output(model, request)
        result = uncalibrated(output, plan or output.plan(), Recipe(None if plan else scheme, {"effort": "fast"}))
        write(output, result, threads or default_threads(), progress)
        entry.with_name(_STAMP).write_bytes(_stamp(entry))
