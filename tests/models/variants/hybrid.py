"""Qwen3-Next and Qwen3.5, which mix delta attention with full attention."""

import torch


def initialize(name, tensor, generator):
    """Some heads remember the whole prompt and some a token or two."""
    if name.endswith("A_log"):
        tensor.copy_(torch.linspace(-5, 1, len(tensor))[torch.randperm(len(tensor), generator=generator)])
    elif name.endswith("norm.weight") and "linear_attn" not in name:
        tensor -= 1


HYBRID = {
    "initialize": initialize,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 48,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 24,
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 96,
    "shared_expert_intermediate_size": 160,
}
UNUSUAL = {
    "layer_types": ["linear_attention"] * 3,
    "linear_value_head_dim": 40,
    "linear_conv_kernel_dim": 3,
    "norm_topk_prob": False,
    "mlp_only_layers": [1],
    "dtype": "bfloat16",
}

VARIANTS = {
    "qwen3-next": ("qwen3_next", HYBRID),
    "qwen3-next-no-attention-wide-values": ("qwen3_next", HYBRID | UNUSUAL),
    "qwen3.5": ("qwen3_5_moe_text", HYBRID),
}

NOT_CONVERTIBLE = NOT_IN_LLAMA_CPP = ("qwen3-next-no-attention-wide-values",)
