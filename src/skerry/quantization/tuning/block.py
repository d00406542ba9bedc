"""Tuning one block: it takes the quantized model's inputs, and aims at the source model's outputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from skerry.layers.decoder import Head, Layer, find
from skerry.layers.rebuilding import with_weights
from skerry.quantization.tuning.forms import tunable_format
from skerry.quantization.tuning.objective import Objective, objective_before
from skerry.quantization.tuning.ops import GroupedOps
from skerry.quantization.tuning.placed import PlacedMatrices, stored_matrices
from skerry.quantization.tuning.quantizer import SLAB_WEIGHTS, FakeQuantizer
from skerry.quantization.tuning.samples import Sample, batches, step_batches
from skerry.weights import Weight

_RATE = 0.1  # the first step's change of a scale, for a block whose error is 1
_CLEARLY_WORSE = 1.002
_BOLDNESS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2)  # multiples of the rounding offsets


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
        training, held_out = self._with_targets(training, held_out)
        objective = objective_before(self.head, training, seed) if self.head else Objective()
        block, matrices = with_weights(self.block, self.rounded), PlacedMatrices(self.devices)
        by_weight = self._quantizers(matrices)
        quantizers = [quantizer for shards in by_weight.values() for quantizer in shards]
        matrices.place_rest(block)

        def judged() -> tuple[float, list[Sample]]:
            outputs = self._advanced(block, matrices, held_out)
            return objective.mean(outputs), outputs

        before, untuned = judged()
        for step, batch in enumerate(step_batches(training, steps, seed)):
            if quantizers:
                self._find_gradients(block, matrices, objective, batch)
            rate = _RATE * min(before, 0.5) ** 1.5 * (1 - step / steps)  # the power fits Granite at 2 and 4 bits
            for quantizer in quantizers:
                quantizer.descend(rate, gathers=step >= steps // 8)  # what the scales can mend goes first
            reach(step + 1)

        # Were the error spread evenly over the state's channels, this would turn squared gradients into curvature.
        _round_offsets(quantizers, before / held_out[0].source.shape[1], lambda: judged()[0])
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
        matrices = PlacedMatrices(self.devices)
        matrices.place_rest(self.block)
        return [
            [replace(sample, source=x) for sample, x in self._outputs(self.block, matrices, group, lambda s: s.source)]
            for group in groups
        ]

    def _advanced(self, block: Layer, matrices: PlacedMatrices, samples: Sequence[Sample]) -> list[Sample]:
        """The samples with their quantized states carried past the block."""
        outputs = self._outputs(block, matrices, samples, lambda sample: sample.quantized)
        return [replace(sample, quantized=x) for sample, x in outputs]

    def _outputs(
        self, block: Layer, matrices: PlacedMatrices, samples: Sequence[Sample], state: Callable[[Sample], Tensor]
    ) -> Iterator[tuple[Sample, Tensor]]:
        for batch in batches(samples, self.pieces.tokens):
            ops = GroupedOps(matrices, [sample.tokens for sample in batch])
            with torch.no_grad():
                outputs = block.forward(ops, torch.cat([state(sample) for sample in batch]).to(ops.device))
            yield from zip(batch, outputs.cpu().split(ops.lengths), strict=True)

    def _quantizers(self, matrices: PlacedMatrices) -> dict[Weight, list[FakeQuantizer]]:
        quantizers: dict[Weight, list[FakeQuantizer]] = {}
        for source in find(self.block, Weight):
            if (weight := self.rounded.get(source)) and len(weight.shape) > 1 and (format := tunable_format(weight)):
                for run, shard in matrices.allocate(weight):
                    stored = np.concatenate([rows for _, rows in stored_matrices(weight, run)])
                    quantizer = FakeQuantizer(format, stored, shard.requires_grad_(), self.pieces.weights)
                    quantizers.setdefault(source, []).append(quantizer)
        return quantizers

    def _find_gradients(
        self, block: Layer, matrices: PlacedMatrices, objective: Objective, batch: Sequence[Sample]
    ) -> None:
        for piece in batches(batch, self.pieces.tokens):
            ops = GroupedOps(matrices, [sample.tokens for sample in piece])
            outputs = block.forward(ops, torch.cat([sample.quantized for sample in piece]).to(ops.device))
            objective.costs(outputs, torch.cat([sample.source for sample in piece]).to(ops.device)).sum().backward()


def _round_offsets(quantizers: Sequence[FakeQuantizer], compliance: float, error: Callable[[], float]) -> None:
    """As boldly as the held-out error allows. No fixed rule is safe: where a few directions dominate the inputs, as in
    a first layer, a whole row's gradients agree, and stepping its codes together undoes what error feedback balanced.
    """

    def round_with(boldness: float) -> None:
        for quantizer in quantizers:
            quantizer.round_offsets(boldness * compliance)

    best, least = 0.0, error()
    for boldness in _BOLDNESS:
        round_with(boldness)
        tried = error()
        if tried < least:
            best, least = boldness, tried
        elif tried > least * _CLEARLY_WORSE:
            break
    round_with(best)
