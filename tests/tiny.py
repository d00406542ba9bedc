"""Tiny random models made by transformers, which is also the oracle for them."""

import copy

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


def save_tiny(folder, architecture="llama", seed=0, dtype=torch.float32, **config):
    """Save a model without a tokenizer, as `dtype`, and return it as transformers loads it in float32.

    Attention is sharp and norms and biases are far from their usual values, so that every part shows in the logits.
    """
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(
        architecture, **copy.deepcopy(DEFAULTS.get(architecture, SHAPES) | config)
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            mean, deviation = 1.0 if "norm" in name else 0.0, 0.3
        else:
            mean, deviation = 0.0, (1.4 if "q_proj" in name or "k_proj" in name else 1.0) * parameter.shape[-1] ** -0.5
        parameter.data.normal_(mean, deviation, generator=generator)
    model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype).save_pretrained(folder)
    return load_reference(folder)


def load_reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def reference_logits(model, tokens):
    """transformers' logits with keys and values rounded to float16, as Skerry's cache rounds them.

    Without the rounding, a router that is near a tie now and then picks another expert, and no tight tolerance holds.
    """
    usual = model.config._attn_implementation
    transformers.AttentionInterface.register("float16_cache", _attend_to_rounded)
    model.set_attn_implementation("float16_cache")
    with torch.no_grad():
        logits = model(torch.tensor([list(tokens)]), use_cache=False).logits[0].numpy()
    model.set_attn_implementation(usual)
    return logits


def _attend_to_rounded(module, queries, keys, values, attention_mask, scaling, **unused):
    mixed = torch.nn.functional.scaled_dot_product_attention(
        queries, keys.half().float(), values.half().float(), is_causal=True, scale=scaling, enable_gqa=True
    )
    return mixed.transpose(1, 2), None
