"""Tiny random models made by transformers, which is also the oracle for them."""

import contextlib
import copy
import sys
from unittest import mock

import torch
import transformers

# No width is a multiple of 256, and no two are equal, so a transposed or misread shape cannot pass.
SHAPES = {
    "vocab_size": 331,
    "hidden_size": 192,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-3,
    "rope_theta": 500.0,
}
DEFAULTS = {
    "llama": SHAPES,
    "granitemoe": SHAPES
    | {
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "embedding_multiplier": 5.0,
        "attention_multiplier": 0.11,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.7,
        "tie_word_embeddings": True,
    },
}


def save_tiny(folder, architecture="llama", seed=0, dtype=torch.float32, initialize=None, **config):
    """Save a model without a tokenizer, as `dtype`, and return it as transformers loads it in float32.

    Attention is sharp and norms and biases are far from their usual values, so that every part shows in the logits.
    `initialize(name, tensor, generator)` may then change any parameter or saved buffer in place.
    """
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(
        architecture, **copy.deepcopy(DEFAULTS.get(architecture, SHAPES) | config)
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    parameters = dict(model.named_parameters())
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in model.state_dict()}
    for name, parameter in (parameters | buffers).items():
        if not parameter.numel():
            continue
        if parameter.ndim == 1 or name.endswith("bias"):
            mean, deviation = 1.0 if "norm" in name else 0.0, 0.3
        else:
            mean, deviation = 0.0, (1.4 if "q_proj" in name or "k_proj" in name else 1.0) * parameter.shape[-1] ** -0.5
        if parameter.is_floating_point():
            parameter.data.normal_(mean, deviation, generator=generator)
        if initialize:
            initialize(name, parameter.data, generator)
    model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype).save_pretrained(folder)
    return load_reference(folder)


def load_reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def reference_logits(model, tokens):
    """transformers' logits with keys and values rounded to float16, as Skerry's cache rounds them.

    Without the rounding, a router that is near a tie now and then picks another expert, and no tight tolerance holds.
    """
    latent = [module for module in model.modules() if hasattr(module, "expand_kv")]
    with contextlib.ExitStack() as patches, torch.no_grad():
        for module in latent:
            patches.enter_context(mock.patch.object(module, "expand_kv", _expanding_rounded(module.expand_kv)))
        if not latent:
            transformers.AttentionInterface.register("float16_cache", _attend_to_rounded)
            transformers.AttentionMaskInterface.register("float16_cache", transformers.masking_utils.eager_mask)
            patches.callback(model.set_attn_implementation, model.config._attn_implementation)
            model.set_attn_implementation("float16_cache")
        return model(torch.tensor([list(tokens)]), use_cache=False).logits[0].numpy()


def _expanding_rounded(expand):
    """Latent attention caches the latent, and not the keys and values that it becomes."""
    return lambda latents, shared: expand(latents.half().float(), shared.half().float())


def _attend_to_rounded(module, queries, keys, values, *arguments, **options):
    attend = sys.modules[type(module).__module__].eager_attention_forward  # which knows the model's sinks
    return attend(module, queries, keys.half().float(), values.half().float(), *arguments, **options)
