"""A plan's blocks and head, each against the torch backend on the CPU, given the input that it really had."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from skerry.api.starting.checking.trial import Trial
from skerry.backends.hybrid.subsets import Subset
from skerry.backends.hybrid.workers import apply, numbers_on
from skerry.backends.torch.cache import PagedCache
from skerry.backends.torch.ops import TorchOps
from skerry.backends.torch.weights import TorchWeights
from skerry.cache.layout import KeysAndValues, pages_for
from skerry.errors import SkerryError
from skerry.executor import Chunk
from skerry.formats import FloatFormat, GroupedFormat
from skerry.layers.decoder import Decoder, Layer, find
from skerry.ops import Feedforward, Heads, Linear, Ops, Routes, T
from skerry.planning.placement import Device, Placement, Split
from skerry.weights import Weight

_EACH_KIND = 3  # blocks; the third is the first to reuse a buffer for streaming
# Of what a block adds to the median token: with float16 operands, and where anything is rounded more coarsely.
_TOLERANCE, _COARSE_TOLERANCE = 0.02, 0.1


class BlockCheck:
    """Run the trial once on `watched`, and then `compare`. What involves only the host is taken on trust."""

    def __init__(self, decoder: Decoder, placement: Placement, trial: Trial) -> None:
        self._decoder, self._placement, self._trial = decoder, placement, trial
        self._chosen, seen = [], Counter[Hashable]()
        for index, block in enumerate(decoder.blocks):
            if index + 1 not in placement.positions:
                continue
            seen[kind := self._kind(index + 1, block)] += 1
            devices = [*self._devices(index + 1, block), *(() if index else self._devices(0, decoder.embed))]
            if seen[kind] <= _EACH_KIND and not all(device.is_host for device in devices):
                self._chosen.append(index)
        kept = {len(decoder.blocks) - 1, *self._chosen, *(index - 1 for index in self._chosen)}
        self._outputs: dict[int, list[np.ndarray]] = {index: [] for index in kept}
        watched = (_Watched(block, partial(self._note, index)) for index, block in enumerate(decoder.blocks))
        self.watched = replace(decoder, blocks=tuple(watched))

    @torch.no_grad()
    def compare(self, logits: np.ndarray) -> None:
        decoder, tokens, compared = self._decoder, self._trial.tokens, self._trial.compared
        outputs = {index: torch.from_numpy(np.concatenate(steps)) for index, steps in self._outputs.items() if steps}
        if self._trial.states is not None:
            outputs[self._placement.positions.start - 2] = torch.from_numpy(self._trial.states)
        rows = [row for span in compared.values() for row in span]
        for index in self._chosen:
            block, ops = decoder.blocks[index], _Reference(tokens, rows)
            x = outputs[index - 1] if index else decoder.embed.forward(ops)
            y = block.forward(ops, x)
            errors = ((outputs[index] - y).norm(dim=1) / (y - x).norm(dim=1).clamp(min=1e-30)).numpy()
            for step, span in compared.items():
                self._judge(f"block {index} in {step}", errors[span], index + 1, block)
        last = len(decoder.blocks) + 1
        if last in self._placement.positions and not self._devices(last, decoder.head)[0].is_host:
            x = outputs[len(decoder.blocks) - 1][[end - 1 for end in self._trial.ends]]
            expected = decoder.head.forward(_Reference(tokens[: len(x)], []), x).numpy()
            self._judge("the head", logit_errors(logits, expected).max(keepdims=True), last, decoder.head)

    def _note(self, index: int, values: np.ndarray) -> np.ndarray:
        if index in self._outputs:
            self._outputs[index].append(values)
        return values

    def _judge(self, part: str, errors: np.ndarray, position: int, layer: object) -> None:
        coarse = _rounds_coarsely(layer, any(device.backend == "cpu" for device in self._devices(position, layer)))
        if not (error := np.median(errors)) < (_COARSE_TOLERANCE if coarse else _TOLERANCE):
            raise SkerryError(f"{part} differs from the CPU's by {error:.1%}")

    def _splits(self, layer: object) -> list[Split]:
        return [self._placement.splits[each] for each in find(layer, Feedforward) if each in self._placement.splits]

    def _devices(self, position: int, layer: object) -> list[Device]:
        return [self._placement.home(position), *(each for split in self._splits(layer) for each in split.devices)]

    def _kind(self, position: int, block: Layer) -> Hashable:
        """Blocks of one kind run the same kernels in the same way."""
        return (
            next(stage for stage in self._placement.stages if position in stage.positions),
            tuple(replace(split, kept=(0,) if split.kept else ()) for split in self._splits(block)),
            frozenset((part.format.name, weight.shape) for weight in find(block, Weight) for part in weight.parts),
            tuple((heads.window, heads.rotation) for heads in find(block, Heads)),
        )


def logit_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """For each token. A shift of all its logits changes nothing."""
    return np.asarray((actual - expected).std(1) / np.maximum(expected.std(1), 1e-30))


def _rounds_coarsely(layer: object, on_cpu_kernels: bool) -> bool:
    """Activations as int8, a quantized cache, or keys so large that float16 blurs their scores."""
    formats = [part.format for linear in find(layer, Linear) for part in linear.weight.parts]
    return (
        (on_cpu_kernels and not all(isinstance(format, FloatFormat) for format in formats))
        or any(isinstance(format, GroupedFormat) and format.input_rounding for format in formats)
        or any(cache.codes or cache.biased_keys for cache in find(layer, KeysAndValues))
    )


@dataclass(frozen=True)
class _Watched:
    block: Layer
    note: Callable[[np.ndarray], np.ndarray]

    def forward(self, ops: Ops[T], x: T) -> T:
        y = self.block.forward(ops, x)
        ops.on_host(y, self.note)
        return y  # and not the host's copy, so that the same kernels are fused as without watching


class _Reference(TorchOps):
    """A whole sequence. Only `rows` get their routed experts, so that few are read from the file."""

    def __init__(self, tokens: list[int], rows: list[int]) -> None:
        weights = TorchWeights()
        chunk = Chunk(tokens, 0, range(pages_for(len(tokens))), len(tokens))
        super().__init__(weights, [chunk], PagedCache(weights.device))
        self._rows = rows

    def experts(self, x: Tensor, routes: Routes[Tensor], experts: Feedforward) -> Tensor:
        total, rows = torch.zeros_like(x), self._rows
        own = replace(routes, experts=routes.experts[rows], weights=routes.weights[rows])
        for expert in own.experts.unique().tolist():
            one, ops = Subset.of(experts, [expert]), TorchOps(TorchWeights(), self.chunks)
            total[rows] += apply(ops, x[rows], own, one.feedforward, numbers_on(self.device, one))
        return total
