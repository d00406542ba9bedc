"""What a killed run resumes from: the finished blocks' rows, and the samples as the last of them left them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from skerry.checkpoints.atomic import atomic_file
from skerry.quantization.tuning.samples import Sample
from skerry.weights import Weight


class Journal:
    """A block is finished once its samples have replaced the earlier ones, which is a single rename."""

    def __init__(self, folder: Path, recipe: str, weights: Sequence[Weight]) -> None:
        """What the folder holds for another `recipe` counts for nothing."""
        self._folder, self._recipe, self._path = folder, recipe, folder / "samples.pt"
        self._numbers = {weight: number for number, weight in enumerate(weights)}
        self.blocks, self.samples = 0, list[Sample]()
        self._tuned: list[int] = []
        if self._path.exists():
            saved = torch.load(self._path)
            if saved["recipe"] == recipe:
                self.blocks, self._tuned = saved["blocks"], saved["tuned"]
                self.samples = [Sample(*fields) for fields in saved["samples"]]
            else:
                self._path.unlink()  # before any of its rows are replaced

    def finish_block(self, rows: Mapping[Weight, np.ndarray], samples: Sequence[Sample]) -> None:
        for weight, stored in rows.items():
            with atomic_file(self._rows_path(weight), stored.nbytes, force=True) as path, path.open("wb") as file:
                np.save(file, stored)
        self.blocks, self.samples = self.blocks + 1, list(samples)
        self._tuned += [self._numbers[weight] for weight in rows]
        fields = [(sample.tokens, sample.source, sample.quantized) for sample in samples]
        size = sum(2 * sample.source.nbytes for sample in samples)
        with atomic_file(self._path, size, force=True) as path:
            torch.save({"recipe": self._recipe, "blocks": self.blocks, "tuned": self._tuned, "samples": fields}, path)

    def tuned_rows(self) -> Iterator[tuple[Weight, np.ndarray]]:
        weights = list(self._numbers)
        return ((weights[number], np.load(self._rows_path(weights[number]))) for number in self._tuned)

    def _rows_path(self, weight: Weight) -> Path:
        return self._folder / f"rows-{self._numbers[weight]}.npy"
