import numpy as np
import torch

import skerry
from tests.tiny import save_tiny

TOKENS = np.random.default_rng(5).integers(0, 331, (4, 128)).tolist()


def save_structured(folder, **config):
    """As in a trained model, a few directions hold most of a layer's input, and some channels are far larger."""

    def initialize(name, tensor, generator):
        if "embed_tokens" in name:
            mixed = torch.randn(len(tensor), 24, generator=generator) @ torch.randn(24, 192, generator=generator)
            tensor.mul_(0.3).add_(mixed / 70)
        elif "layernorm" in name:
            tensor[::32] *= 5

    return save_tiny(folder, "granitemoe", dtype="bfloat16", initialize=initialize, num_hidden_layers=2, **config)


def quantize(source, out, **options):
    return skerry.quantize(source, out, **{"calibration_tokens": 2048, "progress": False, "threads": 1} | options)


def spy(monkeypatch, owner, name, fail_at=None, error=KeyboardInterrupt):
    calls, original = [], getattr(owner, name)

    def watched(*arguments):
        calls.append(arguments)
        if len(calls) == fail_at:
            raise error
        return original(*arguments)

    monkeypatch.setattr(owner, name, watched)
    return calls


def divergence(reference, path):
    """From transformers' own predictions, on tokens that calibration never saw."""
    with torch.no_grad(), skerry.load(path, threads=1) as model:
        theirs = reference(torch.tensor(TOKENS)).logits.log_softmax(-1)
        ours = torch.tensor(np.array([model.logits(tokens) for tokens in TOKENS])).log_softmax(-1)
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())
