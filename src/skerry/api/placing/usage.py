"""Which experts a model uses most: what calibration left in its file, and what earlier runs left in the cache."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from skerry.checkpoints import Checkpoint
from skerry.disk_cache import cache_folder, digest, files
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
    files.save(path, np.concatenate(totals).astype("<u8").data)


def _of_earlier_runs(decoder: Decoder, checkpoint: Checkpoint) -> Usage:
    saved = files.load(_path(checkpoint))
    return Usage() if saved is None else usage_from(decoder, np.frombuffer(saved, "<u8"), "earlier runs")


def _path(checkpoint: Checkpoint) -> Path:
    return cache_folder() / "usage" / digest(str(checkpoint.path.resolve()))
