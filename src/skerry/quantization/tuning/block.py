"""Tuning one block: it takes the quantized model's inputs, and aims at the source model's outputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from skerry.layers.decoder import Head, Layer, find
from skerry.layers.rebuilding import with_weights
from skerry.quantization.tuning.forms import tunable_format
from skerry.quantization.tuning.matrices import Matrices, stored_matrices
from skerry.quantization.tuning.objective import Objective, objective_before
from skerry.quantization.tuning.ops import GroupedOps
from skerry.quantization.tuning.quantizer import SLAB_WEIGHTS, FakeQuantizer, Rates
from skerry.quantization.tuning.samples import Sample, batches, step_batches
from skerry.weights import Weight

_GAIN_REACH = 0.2  # how far all the steps together can move a scale, for a block whose own error is 1
_OFFSET_REACH = 0.62  # in codes. A code changes at 0.5, so only if nearly all of its gradients agree
_LONGEST_OFFSET_STEP = 0.04  # a few steps agree by chance


@dataclass(frozen=True)
class Pieces:
    """The most that a device works on at once."""

    tokens: int = 2048  # but always a whole sequence
    weights: int = SLAB_WEIGHTS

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
    head: Head | None  # if it follows this block
    rounded: Mapping[Weight, Weight]
    devices: Sequence[torch.device]
    pieces: Pieces

    def tune(
        self,
        training: Sequence[Sample],
        held_out: Sequence[Sample],
        steps: int,
        seed: int,
        reach: Callable[[int], None],
    ) -> Tuned:
        """`reach` is told how many steps are done."""
        inputs = held_out
        training, held_out = self._with_targets(training, held_out)
        objective = objective_before(self.head, training, seed) if self.head else Objective()
        block, matrices = with_weights(self.block, self.rounded), Matrices(self.devices)
        by_weight = self._quantizers(matrices)
        quantizers = [quantizer for shards in by_weight.values() for quantizer in shards]
        matrices.place_rest(block)

        def judged() -> tuple[float, list[Sample]]:
            outputs = self._advanced(block, matrices, held_out)
            return objective.mean(outputs), outputs

        before, untuned = judged()
        coarseness = _own_error(inputs, untuned)
        for step, batch in enumerate(step_batches(training, steps, seed)):
            if quantizers:
                self._find_gradients(block, matrices, objective, batch)
            rates = _rates(step, steps, coarseness)
            for quantizer in quantizers:
                quantizer.descend(rates)
            reach(step + 1)

        after, outputs = judged()
        rows = {}
        if after < before:
            rows = {weight: np.concatenate([each.stored() for each in shards]) for weight, shards in by_weight.items()}
        else:
            outputs = untuned
            for quantizer in quantizers:
                quantizer.reset()
        return Tuned(rows, self._advanced(block, matrices, training), outputs, before, after)

    def _with_targets(self, *groups: Sequence[Sample]) -> list[list[Sample]]:
        """The samples with their source states carried past the block."""
        matrices = Matrices(self.devices)
        matrices.place_rest(self.block)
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
                    quantizer = FakeQuantizer(format, stored, shard.requires_grad_(), self.pieces.weights)
                    quantizers.setdefault(source, []).append(quantizer)
        return quantizers

    def _find_gradients(self, block: Layer, matrices: Matrices, objective: Objective, batch: Sequence[Sample]) -> None:
        for piece in batches(batch, self.pieces.tokens):
            ops = GroupedOps(matrices, [sample.tokens for sample in piece])
            outputs = block.forward(ops, torch.cat([sample.quantized for sample in piece]).to(ops.device))
            objective.costs(outputs, torch.cat([sample.source for sample in piece]).to(ops.device)).sum().backward()


def _own_error(inputs: Sequence[Sample], outputs: Sequence[Sample]) -> float:
    """The error in what the block adds to a token's state, as a share of what it should add."""
    shares = []
    for before, after in zip(inputs, outputs, strict=True):
        added = after.source - before.source
        shares.append((after.quantized - before.quantized - added).norm(dim=-1) / added.norm(dim=-1))
    return float(torch.cat(shares).nan_to_num().median().clamp(max=1))


def _rates(step: int, steps: int, coarseness: float) -> Rates:
    share = 2 * (steps - step) / (steps * (steps + 1))  # falls in a line, and sums to 1
    gains = _GAIN_REACH * coarseness * share
    return Rates(offsets=min(_OFFSET_REACH * share, _LONGEST_OFFSET_STEP), gains=gains, row_gains=gains / 2)
