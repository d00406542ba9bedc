"""What calibration learnt. It stays in the cache, so that quantizing to a second size costs only the rounding."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from skerry.backends.cpu.vector import best_instruction_set
from skerry.disk_cache import cache_folder, digest, files, source_digest
from skerry.disk_cache.locks import empty
from skerry.errors import SkerryError
from skerry.layers.decoder import Decoder, find
from skerry.layers.feedforward import RoutedExperts
from skerry.models import Model
from skerry.ops import Feedforward
from skerry.progress import size_text
from skerry.quantization.calibration.archives import is_intact, read_archive
from skerry.quantization.calibration.gathering import gather, moments_path
from skerry.quantization.calibration.moments import Moments, stored_bytes
from skerry.quantization.calibration.probes import probe, read_effects
from skerry.quantization.calibration.samples import Samples
from skerry.quantization.keeping import caching, only_subfolder, source_version, taking_turns
from skerry.quantization.source import source_name, source_origin
from skerry.quantization.stages import Stage, Workers, stages_of
from skerry.weights import Weight

_SEAL = "seal"  # how the files looked after the last run that ended well


class Statistics:
    def __init__(self, folder: Path, decoder: Decoder) -> None:
        self.folder, self._decoder = folder, decoder
        self._effects = read_effects(folder)

    def effects(self, weight: Weight) -> list[float]:
        """The KL divergence that its `probe_format` costs in each use of the weight, the embedding's first."""
        return self._effects.get(weight.gguf_name, [])

    def peaks(self, weights: Collection[Weight]) -> dict[Weight, np.ndarray]:
        """The largest magnitude of each input column, over all of a weight's experts."""
        return {weight: moments.peaks(weight).max(0) for weight, moments in self._with_moments(weights)}

    def expert_counts(self) -> list[np.ndarray]:
        gates = {layer.experts.gate.weight for layer in find(self._decoder, RoutedExperts)}
        return [moments.counts(gate) for gate, moments in self._with_moments(gates)]

    @contextmanager
    def moments(self, stage: Stage) -> Iterator[Moments]:
        with read_archive(moments_path(self.folder, stage)) as arrays:
            yield Moments(arrays)

    def _with_moments(self, weights: Collection[Weight]) -> Iterator[tuple[Weight, Moments]]:
        """In the model's order."""
        for stage in stages_of(self._decoder):
            if own := [weight for weight in stage.weights if weight in weights]:
                with self.moments(stage) as moments:
                    yield from ((weight, moments) for weight in own)


@contextmanager
def calibrated(
    model: Model, samples: Samples, workers: Workers, is_brief: bool, probes_all: bool
) -> Iterator[Statistics]:
    """No other process can change them while the context lasts.

    A source has one entry, and another for the brief runs whose moments are not for rounding, so that those never
    displace the work of hours. Only choosing formats needs every weight's `effects`.
    """
    checkpoint, decoder, name = model.checkpoint, model.decoder, source_name(model.checkpoint)
    entry = cache_folder() / "statistics" / f"{name[:48]}{'-brief' * is_brief}-{digest(source_origin(checkpoint))}"
    version = digest((source_version(checkpoint), source_digest("backends/cpu"), best_instruction_set().name, samples))
    with ExitStack() as held:
        with caching("the calibration's statistics"):
            held.enter_context(taking_turns(entry, workers.progress))
            folder = only_subfolder(entry, version)
            _drop_if_damaged(folder, decoder)
            if not moments_path(folder, stages_of(decoder)[-1]).exists():
                _check_room(folder, decoder, samples)
                gather(decoder, samples, folder, workers, f"Calibrating {name} on {samples.tokens:,} tokens")
            probe(decoder, samples.probes, probes_all, folder, workers)
            for path in list(folder.glob("carried-*")):  # what killed runs left
                path.unlink()
            seal = _seal(folder)
        yield Statistics(folder, decoder)
        files.save(folder / _SEAL, seal)


def _seal(folder: Path) -> bytes:
    states = sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in folder.glob("*.npz"))
    return digest(states).encode()


def _drop_if_damaged(folder: Path, decoder: Decoder) -> None:
    """Sealed files are not read twice. If a checksum fails in use, that run leaves no seal, and the next checks all."""
    seal = folder / _SEAL
    is_sealed = bytes(files.load(seal) or b"") == _seal(folder)
    files.remove(seal)
    present = [moments_path(folder, stage).exists() for stage in stages_of(decoder)]
    has_gaps = present != sorted(present, reverse=True)
    if has_gaps or not (is_sealed or all(map(is_intact, folder.glob("*.npz")))):
        empty(folder)


def _check_room(folder: Path, decoder: Decoder, samples: Samples) -> None:
    shared = {feedforward.up.weight for feedforward in find(decoder, Feedforward)}  # it has the gate's input
    needed = sum(stored_bytes(w) for w in decoder.weights if len(w.shape) > 1 and w not in shared)
    needed += 2 * 4 * decoder.state_width * samples.tokens - sum(path.stat().st_size for path in folder.iterdir())
    if needed > (free := shutil.disk_usage(folder).free):
        raise SkerryError(
            f"Calibration keeps about {size_text(needed)} of statistics in {cache_folder()}, where "
            f"{size_text(free)} is free. Set SKERRY_CACHE to a folder with room, or use --effort fast with a "
            "--scheme."
        )
