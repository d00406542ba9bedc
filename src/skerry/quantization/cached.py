"""Quantize a model once, and find it in the cache from then on.

Each source and plan has a folder with a lock, one GGUF file that is named by all that went into it, and a seal that
records how the file looked when it was finished.
"""

import hashlib
import sys
from collections.abc import Mapping
from pathlib import Path

from skerry.checkpoints.atomic import DestinationError
from skerry.disk_cache import cache_folder, source_digest
from skerry.errors import SkerryError
from skerry.formats import F32, FloatFormat, Format
from skerry.models import Model
from skerry.planning import gguf_formats, plan_formats
from skerry.quantization.exports import Plan, Request
from skerry.quantization.quantize import write_model
from skerry.quantization.source import source_files, source_name, source_origin
from skerry.rules import scheme_named
from skerry.weights import Weight

_CODE = (
    *("quantization", "planning", "rules", "models", "layers", "text"),
    *("layouts", "weights", "checkpoints", "formats", "backends/cpu/vector"),
)
_LOCK, _SEAL = "lock", "seal"


def cached_quantization(
    model: Model, wanted: str | Mapping[Weight, Format], threads: int | None = None, progress: bool = True
) -> Path:
    """The path to open in place of the model's, for a scheme or a plan. It is the model's own if that will do."""
    if isinstance(wanted, str):
        name = scheme = scheme_named(wanted)
        plan, own_plan = gguf_formats(plan_formats(model, scheme)), None
    else:
        name = f"rules-{_digest([(weight.gguf_name, format.name) for weight, format in wanted.items()])}"
        scheme, plan, own_plan = "rules", dict(wanted), wanted
    if all(_will_do(weight, format, scheme) for weight, format in plan.items()):
        return model.checkpoint.path
    label = f"{source_name(model.checkpoint)[:48]}-{name}-{_digest(source_origin(model.checkpoint))}"
    entry = cache_folder() / "models" / label / f"{_version(model)}.gguf"
    if not _is_intact(entry):
        try:
            _fill(entry, model, scheme, own_plan, threads, progress)
        except (OSError, DestinationError) as error:
            raise SkerryError(
                f"Cannot cache the quantized model. Set SKERRY_CACHE to a writable folder with room. ({error})"
            ) from None
    return entry


def _will_do(weight: Weight, planned: Format, scheme: str) -> bool:
    """Widening a norm, a bias, a router or another small weight to float32 would change nothing."""
    is_small = planned is F32 and (scheme != "F32" or len(weight.shape) == 1 or weight.role == "router")
    return all(part.format is planned or (is_small and isinstance(part.format, FloatFormat)) for part in weight.parts)


def _digest(identity: object) -> str:
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]


def _version(model: Model) -> str:
    files = [(path.name, path.stat()) for path in source_files(model.checkpoint)]
    states = [(name, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for name, status in files]
    return _digest((states, [source_digest(folder) for folder in _CODE]))


def _seal(entry: Path) -> bytes:
    status = entry.stat()
    return f"{entry.name} {status.st_size} {status.st_mtime_ns}".encode()


def _is_intact(entry: Path) -> bool:
    try:
        return entry.with_name(_SEAL).read_bytes() == _seal(entry)
    except OSError:
        return False


def _fill(entry: Path, model: Model, scheme: str, plan: Plan | None, threads: int | None, progress: bool) -> None:
    from filelock import FileLock, Timeout

    entry.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(entry.with_name(_LOCK))
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        if progress:
            print("Waiting for another process that is quantizing this model.", file=sys.stderr, flush=True)
        held = lock.acquire()
    with held:
        if _is_intact(entry):
            return
        for path in entry.parent.iterdir():  # superseded, damaged, or left by a run that was killed
            if path.name != _LOCK:
                path.unlink()
        write_model(model, Request(entry, "gguf", scheme), threads, progress, plan)
        entry.with_name(_SEAL).write_bytes(_seal(entry))
