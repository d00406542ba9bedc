"""What a killed run resumes from: the finished blocks' rows, and the samples as the last of them left them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from skerry.quantization.calibration.archives import is_intact, read_archive, write_archive
from skerry.quantization.tuning.samples import Sample
from skerry.weights import Weight


class Journal:
    """A block is finished once its samples have replaced the earlier ones, which is a single rename."""

    def __init__(self, folder: Path, recipe: str, texts: Sequence[Sequence[int]]) -> None:
        """What the folder holds counts for nothing if it is damaged, or is for another `recipe`."""
        self._folder, self._recipe, self._path = folder, recipe, folder / "samples.npz"
        self.blocks, self.samples = 0, list[Sample]()
        if is_intact(self._path):
            with read_archive(self._path) as saved:
                blocks = int(saved["blocks"])
                if str(saved["recipe"]) == recipe and all(is_intact(self._rows_path(i)) for i in range(blocks)):
                    self.blocks = blocks
                    self.samples = [
                        Sample(tokens, *torch.tensor(saved[f"states/{index}"])) for index, tokens in enumerate(texts)
                    ]
        if not self.blocks:
            self._path.unlink(missing_ok=True)  # before any of its rows are replaced

    def finish_block(self, rows: Mapping[Weight, np.ndarray], samples: Sequence[Sample]) -> None:
        write_archive(self._rows_path(self.blocks), ((weight.gguf_name, stored) for weight, stored in rows.items()))
        self.blocks, self.samples = self.blocks + 1, list(samples)
        write_archive(self._path, self._stored())

    def tuned_rows(self, weights: Sequence[Weight]) -> Iterator[tuple[Weight, np.ndarray]]:
        for block in range(self.blocks):
            with read_archive(self._rows_path(block)) as rows:
                yield from ((weight, rows[weight.gguf_name]) for weight in weights if weight.gguf_name in rows)

    def _stored(self) -> Iterator[tuple[str, np.ndarray]]:
        yield "recipe", np.array(self._recipe)
        yield "blocks", np.array(self.blocks)
        for index, sample in enumerate(self.samples):
            yield f"states/{index}", torch.stack((sample.source, sample.quantized)).numpy()

    def _rows_path(self, block: int) -> Path:
        return self._folder / f"rows-{block}.npz"
