"""Rounded tiny models for the tests of tuning."""

from dataclasses import replace

import numpy as np
import torch

from skerry.backends.torch.ops import TorchOps
from skerry.backends.torch.weights import TorchWeights
from skerry.executor import Chunk
from skerry.formats import F16, GroupedFormat, grouped_rows
from skerry.layers.rebuilding import with_weights
from skerry.weights.parts import Derived, row_count


def holding(weight, format, rows):
    part = Derived(weight.name, weight.parts[0].path, format, weight.shape, lambda first, stop: rows[first:stop])
    return replace(weight, parts=(part,))


def rounded_plainly(decoder):
    """Every large matrix at 4 bits, with a scale for each row that is a fifth too small."""

    def rounded(weight):
        values = weight.floats().reshape(-1, weight.shape[-1])
        scales = (abs(values).max(1, keepdims=True) / 7).astype(np.float16)
        codes = (np.rint(values / scales) + 8).astype(np.uint8)
        format = GroupedFormat("int4", weight.shape[-1], weight.shape[-1], F16)
        return holding(weight, format, grouped_rows(format, codes[:, ::2] | codes[:, 1::2] << 4, scales * 0.8))

    roles = ("attention", "expert", "shared_expert", "mlp")
    wanted = [w for w in decoder.weights if w.role in roles and len(w.shape) > 1 and "bias" not in w.name]
    return {weight: rounded(weight) for weight in wanted if weight.shape[-1] % 16 == 0}


def stored(weights):
    return {key.name: kept.parts[0].rows(0, row_count(kept.parts[0])).tobytes() for key, kept in weights.items()}


def logits(decoder, sequences):
    with torch.no_grad():
        return decoder.forward(TorchOps(TorchWeights(), [Chunk(ids, 0, (), len(ids)) for ids in sequences]))


def divergence(decoder, weights, sequences):
    source, other = (logits(model, sequences).log_softmax(-1) for model in (decoder, with_weights(decoder, weights)))
    return float((source.exp() * (source - other)).sum(-1).mean())
