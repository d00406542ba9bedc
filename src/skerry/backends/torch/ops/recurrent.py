"""Recurrent operations, one sequence and one token at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from skerry.backends.torch.ops.step import Step
from skerry.ops.recurrent import UNIT_EPSILON, Convolution, DeltaRule


class RecurrentOps(Step):
    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor:
        taps = self.weights.floats(convolution.weight).reshape(-1, convolution.taps).T
        sums = []
        for chunk, new in zip(self.chunks, x.split(self.lengths), strict=True):
            inputs = torch.cat((self.states.read(convolution.state, chunk), new))
            self.states.write(convolution.state, chunk, inputs[len(new) :])
            terms = [inputs[index * convolution.dilation :][: len(new)] * tap for index, tap in enumerate(taps)]
            sums.append(torch.stack(terms).sum(0))
        return silu(torch.cat(sums))

    def delta_rule(self, inputs: Sequence[Tensor], decays: Tensor, strengths: Tensor, rule: DeltaRule) -> Tensor:
        heads, key_size, _ = rule.state.shape
        queries, keys, values = torch.cat(tuple(inputs), 1).split(list(rule.widths), 1)
        shared = [rule.key_head(head) for head in range(heads)]
        queries, keys = (_unit(x.unflatten(1, (-1, 1, key_size)))[:, shared] for x in (queries, keys))
        values = values.unflatten(1, (heads, 1, -1))  # like queries and keys, a row for each token and head
        lengths = softplus(decays + self.weights.floats(rule.decay_bias).flatten()).unflatten(1, (heads, -1, 1))
        logarithms = self.weights.floats(rule.rate).view(heads, 1, 1) * lengths
        terms = (
            x.split(self.lengths) for x in (queries, keys, values, logarithms, strengths.sigmoid()[..., None, None])
        )
        outputs = []
        for chunk, *own in zip(self.chunks, *terms, strict=True):
            recalled, state = self._recall(self.states.read(rule.state, chunk), *own)
            self.states.write(rule.state, chunk, state)
            outputs.append(recalled)
        return torch.cat(outputs).flatten(1) * float(key_size**-0.5)

    def _recall(
        self, state: Tensor, queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, shares: Tensor
    ) -> tuple[Tensor, Tensor]:
        """What each token of a sequence reads, and the state after the last."""
        outputs = []
        for query, key, value, kept, share in zip(queries, keys, values, log_decays.exp(), shares, strict=True):
            state = state * kept
            state = state + key.mT * (share * (value - key @ state))
            outputs.append(query @ state)
        return torch.stack(outputs), state


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + UNIT_EPSILON)
