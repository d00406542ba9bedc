"""Which experts a model uses most: what calibration left in its file, and what earlier runs left in the cache."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from skerry.checkpoints import Checkpoint
from skerry.checkpoints.atomic import DestinationError, atomic_file
from skerry.disk_cache import cache_folder
from skerry.layers.decoder import Decoder
from skerry.planning.placement.usage import Usage, experts_by_block, stored_usage, usage_from


def known_usage(decoder: Decoder, checkpoint: Checkpoint) -> Usage:
    stored, seen = stored_usage(decoder, checkpoint.metadata), _of_earlier_runs(decoder, checkpoint)
    if not (stored.counts and seen.counts):
        return stored if stored.counts else seen
    counts = {block: stored.counts[block] + seen.counts[block] for block in stored.counts}
    return Usage(counts, f"{stored.source} and {seen.source}")


def keep_usage(decoder: Decoder, checkpoint: Checkpoint, counts: Mapping[int, np.ndarray]) -> None:
    """Adds a run's counts. They only help later plans, so a cache that cannot take them is no error."""
    if not counts:
        return
    earlier, path = _of_earlier_runs(decoder, checkpoint).counts, _path(checkpoint)
    totals = [
        np.zeros(experts, np.int64) + earlier.get(block, 0) + counts.get(block, 0)
        for block, experts in experts_by_block(decoder).items()
    ]
    flat = np.concatenate(totals).astype("<u8")
    with suppress(OSError, DestinationError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path, flat.nbytes, force=True) as partial:
            flat.tofile(partial)


def _of_earlier_runs(decoder: Decoder, checkpoint: Checkpoint) -> Usage:
    try:
        return usage_from(decoder, np.fromfile(_path(checkpoint), "<u8"), "earlier runs")
    except OSError:
        return Usage()


def _path(checkpoint: Checkpoint) -> Path:
    return cache_folder() / "usage" / hashlib.sha256(os.fsencode(checkpoint.path.resolve())).hexdigest()[:32]
