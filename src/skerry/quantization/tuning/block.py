"""Tuning one block: it takes the quantized model's inputs, and aims at the source model's outputs."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from skerry.layers.decoder import Layer, find
from skerry.layers.rebuilding import with_weights
from skerry.ops import Linear
from skerry.quantization.tuning.forms import tunable_format
from skerry.quantization.tuning.matrices import Matrices, stored_matrices
from skerry.quantization.tuning.ops import GroupedOps
from skerry.quantization.tuning.quantizer import FakeQuantizer, Rates
from skerry.quantization.tuning.samples import Sample, batches, shuffled_forever, token_count
from skerry.weights import Weight

_STEP_TOKENS = 1024
_CACHED_WEIGHTS = 1 << 17  # a slab that a CPU's thread keeps in its cache


@dataclass(frozen=True)
class Pieces:
    """The most that a device works on at once."""

    tokens: int = 2048  # but always a whole sequence
    weights: int = 1 << 26

    def halved(self) -> "Pieces":
        return Pieces(self.tokens // 2, self.weights // 2)


@dataclass(frozen=True)
class Tuned:
    rows: Mapping[Weight, np.ndarray]  # by source weight. Empty if tuning did not help
    training: list[Sample]  # after the block
    held_out: list[Sample]
    error_before: float
    error_after: float


@dataclass(frozen=True)
class BlockTuner:
    block: Layer
    rounded: Mapping[Weight, Weight]
    devices: Sequence[torch.device]
    pieces: Pieces

    def tune(
        self, training: Sequence[Sample], held_out: Sequence[Sample], steps: int, seed: int, stepped: Callable[[], None]
    ) -> Tuned:
        training, held_out = self._with_targets(training, held_out)
        block, matrices = with_weights(self.block, self.rounded), Matrices(self.devices)
        quantizers = self._quantizers(matrices)
        _place_rest(block, matrices)
        untuned = self._advanced(block, matrices, held_out)
        before = _mean_error(untuned)

        endless = shuffled_forever(training, torch.Generator().manual_seed(seed))
        for step, batch in zip(range(steps), batches(endless, min(_STEP_TOKENS, token_count(training))), strict=False):
            if quantizers:
                self._find_gradients(block, matrices, batch)
            for quantizer in itertools.chain(*quantizers.values()):
                quantizer.descend(_rates(step, steps, before))
            stepped()

        judged = self._advanced(block, matrices, held_out)
        if (after := _mean_error(judged)) < before:
            rows = {
                weight: np.concatenate([shard.stored() for shard in shards]) for weight, shards in quantizers.items()
            }
            return Tuned(rows, self._advanced(block, matrices, training), judged, before, after)
        quantizers.clear()
        matrices.shards.clear()
        _place_rest(block, matrices)
        return Tuned({}, self._advanced(block, matrices, training), untuned, before, after)

    def _with_targets(self, *groups: Sequence[Sample]) -> list[list[Sample]]:
        """The samples with their source states carried past the block."""
        matrices = Matrices(self.devices)
        _place_rest(self.block, matrices)
        return [
            [replace(sample, source=x) for sample, x in self._outputs(self.block, matrices, group, lambda s: s.source)]
            for group in groups
        ]

    def _advanced(self, block: Layer, matrices: Matrices, samples: Sequence[Sample]) -> list[Sample]:
        """The samples with their quantized states carried past the block."""
        outputs = self._outputs(block, matrices, samples, lambda sample: sample.quantized)
        return [replace(sample, quantized=x) for sample, x in outputs]

    def _outputs(
        self, block: Layer, matrices: Matrices, samples: Sequence[Sample], state: Callable[[Sample], Tensor]
    ) -> Iterator[tuple[Sample, Tensor]]:
        for batch in batches(samples, self.pieces.tokens):
            ops = GroupedOps(matrices, [sample.tokens for sample in batch])
            with torch.no_grad():
                outputs = block.forward(ops, torch.cat([state(sample) for sample in batch]).to(ops.device))
            yield from zip(batch, outputs.cpu().split(ops.lengths), strict=True)

    def _quantizers(self, matrices: Matrices) -> dict[Weight, list[FakeQuantizer]]:
        quantizers: dict[Weight, list[FakeQuantizer]] = {}
        for source in find(self.block, Weight):
            if (weight := self.rounded.get(source)) and len(weight.shape) > 1 and (format := tunable_format(weight)):
                for run, shard in matrices.allocate(weight):
                    stored = np.concatenate([rows for _, rows in stored_matrices(weight, run)])
                    slab = _CACHED_WEIGHTS * torch.get_num_threads() if shard.is_cpu else self.pieces.weights
                    quantizers.setdefault(source, []).append(
                        FakeQuantizer(format, stored, shard.requires_grad_(), slab)
                    )
        return quantizers

    def _find_gradients(self, block: Layer, matrices: Matrices, batch: Sequence[Sample]) -> None:
        for piece in batches(batch, self.pieces.tokens):
            ops = GroupedOps(matrices, [sample.tokens for sample in piece])
            outputs = block.forward(ops, torch.cat([sample.quantized for sample in piece]).to(ops.device))
            _errors(outputs, torch.cat([sample.source for sample in piece]).to(ops.device)).sum().backward()


def _place_rest(block: Layer, matrices: Matrices) -> None:
    for linear in find(block, Linear):
        if linear.weight not in matrices.shards:
            matrices.place(linear.weight)


def _rates(step: int, steps: int, error: float) -> Rates:
    left = 2 * (1 - step / steps) / steps
    return Rates(offsets=min(0.6 * left, 0.04), gains=0.02 * left, row_gains=0.02 * left)


def _errors(outputs: Tensor, targets: Tensor) -> Tensor:
    """Each token's, as a share of its own size: the next norm divides by that, and a few tokens are huge."""
    return (outputs - targets).square().sum(-1) / targets.square().sum(-1).clamp(min=1e-30)


def _mean_error(samples: Sequence[Sample]) -> float:
    return float(torch.cat([_errors(sample.quantized, sample.source) for sample in samples]).mean())
