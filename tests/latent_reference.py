"""transformers as the oracle for models with latent attention."""

import contextlib
from unittest import mock

import torch


def latent_reference_logits(model, tokens):
    """As `reference_logits`, but what is rounded to float16 is the latent, before it becomes keys and values."""

    def rounding(expand):
        return lambda latents, shared: expand(latents.half().float(), shared.half().float())

    with contextlib.ExitStack() as patches, torch.no_grad():
        for module in model.modules():
            if hasattr(module, "expand_kv"):
                patches.enter_context(mock.patch.object(module, "expand_kv", rounding(module.expand_kv)))
        return model(torch.tensor([list(tokens)]), use_cache=False).logits[0].numpy()
