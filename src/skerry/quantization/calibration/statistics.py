"""What calibration learnt. It stays in the cache, so that quantizing to a second size costs only the rounding."""

import shutil
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from skerry.backends.cpu.vector import best_instruction_set
from skerry.disk_cache import cache_folder, source_digest
from skerry.errors import SkerryError
from skerry.layers.decoder import Decoder, find
from skerry.layers.feedforward import RoutedExperts
from skerry.models import Model
from skerry.ops import Feedforward
from skerry.progress import progress_bar
from skerry.quantization.calibration.archives import read_archive
from skerry.quantization.calibration.gathering import CARRIED, EFFECTS, gather, moments_path
from skerry.quantization.calibration.moments import Moments, stored_bytes
from skerry.quantization.calibration.samples import Samples
from skerry.quantization.keeping import digest, locked, only_subfolder, source_version
from skerry.quantization.source import source_name, source_origin
from skerry.quantization.stages import Stage, stages_of
from skerry.weights import Weight


class Statistics:
    def __init__(self, folder: Path, decoder: Decoder) -> None:
        self.folder, self._decoder = folder, decoder
        self._stage_of = {weight: stage for stage in stages_of(decoder) for weight in stage.weights}
        self._effects: defaultdict[str, list[float]] = defaultdict(list)
        with read_archive(folder / EFFECTS) as arrays:
            for name, effect in arrays["effects"].tolist():
                self._effects[name].append(float.fromhex(effect))

    def effects(self, weight: Weight) -> list[float]:
        """The KL divergence that its `probe_format` costs in each use of the weight, the embedding's first."""
        return self._effects[weight.gguf_name]

    def peaks(self, weight: Weight) -> np.ndarray:
        with self.moments(self._stage_of[weight]) as moments:
            return moments.peaks(weight)

    def expert_counts(self) -> list[np.ndarray]:
        counts = []
        for layer in find(self._decoder, RoutedExperts):
            with self.moments(self._stage_of[layer.experts.gate.weight]) as moments:
                counts.append(moments.counts(layer.experts.gate.weight))
        return counts

    @contextmanager
    def moments(self, stage: Stage) -> Iterator[Moments]:
        path = moments_path(self.folder, stage)
        if not path.exists():
            raise SkerryError(f"{path} was deleted while it was in use. Run the same command again to carry on.")
        with read_archive(path) as arrays:
            yield Moments(arrays)


@contextmanager
def calibrated(model: Model, samples: Samples, pool: Executor, threads: int, progress: bool) -> Iterator[Statistics]:
    """There is one entry for each source. No other process can change it while the context lasts."""
    checkpoint, name = model.checkpoint, source_name(model.checkpoint)
    entry = cache_folder() / "statistics" / f"{name[:48]}-{digest(source_origin(checkpoint))}"
    version = digest((source_version(checkpoint), source_digest("backends/cpu"), best_instruction_set().name, samples))
    with ExitStack() as held:
        try:
            held.enter_context(locked(entry, progress))
            folder = only_subfolder(entry, version)
            _drop_if_damaged(folder, model.decoder)
            if not (folder / EFFECTS).exists():
                _check_room(folder, model.decoder, samples)
                title = f"Calibrating {name} on {samples.tokens:,} tokens"
                with progress_bar(title, len(stages_of(model.decoder)), progress) as advance:
                    gather(model.decoder, samples, folder, pool, threads, advance)
            for path in (folder / CARRIED, *folder.glob("*.partial")):  # also after a kill at the very end
                path.unlink(missing_ok=True)
        except OSError as error:
            raise SkerryError(
                f"Cannot keep the calibration's statistics. Set SKERRY_CACHE to a writable folder with room. ({error})"
            ) from None
        yield Statistics(folder, model.decoder)


def _drop_if_damaged(folder: Path, decoder: Decoder) -> None:
    """A stage's moments are written before anything that follows them, so those that are there have no gaps."""
    present = [moments_path(folder, stage).exists() for stage in stages_of(decoder)]
    is_whole = all(present) if (folder / EFFECTS).exists() else present == sorted(present, reverse=True)
    if not (is_whole and all(map(_is_intact, folder.glob("*.npz")))):
        for path in folder.iterdir():
            path.unlink()


def _is_intact(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, EOFError):
        return False


def _check_room(folder: Path, decoder: Decoder, samples: Samples) -> None:
    shared = {feedforward.up.weight for feedforward in find(decoder, Feedforward)}  # it has the gate's input
    needed = sum(stored_bytes(w) for w in decoder.weights if len(w.shape) > 1 and w not in shared)
    needed += 2 * 4 * decoder.state_width * samples.tokens - sum(path.stat().st_size for path in folder.iterdir())
    if needed > (free := shutil.disk_usage(folder).free):
        raise SkerryError(
            f"Calibration keeps about {needed / 2**30:.1f} GiB of statistics in {cache_folder()}, where "
            f"{free / 2**30:.1f} GiB is free. Set SKERRY_CACHE to a folder with room, or use --effort fast."
        )
