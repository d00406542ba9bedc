"""Kimi Linear, with the keys of Moonshot's config and with transformers' own."""

import torch

from tests.models.variants.deepseek import GROUPS
from tests.models.variants.deepseek import SHAPES as DEEPSEEK


def initialize(name, tensor, generator):
    """Some heads remember the whole prompt and some a token or two."""
    if name.endswith("A_log"):
        tensor.copy_(torch.linspace(-5, 1, tensor.numel()).view_as(tensor))


KIMI = {key: value for key, value in DEEPSEEK.items() if key != "n_routed_experts"} | {
    "initialize": initialize,
    "num_experts": 12,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
TABLE = {"num_heads": 4, "head_dim": 24, "short_conv_kernel_size": 4, "kda_layers": [1, 3], "full_attn_layers": [2]}
PUBLISHED = {
    "q_lora_rank": None,
    "num_shared_experts": 2,
    "moe_router_activation_func": "sigmoid",
    "mla_use_nope": True,
    "linear_attn_config": TABLE,
}
UNUSUAL = {
    "rms_norm_eps": 1e-3,
    "linear_num_heads": 6,
    "linear_head_dim": 24,
    "linear_conv_kernel_dim": 3,
    "layer_types": ["full_attention", "linear_attention", "linear_attention"],
    "mlp_layer_types": ["dense", "dense", "sparse"],
    "norm_topk_prob": False,
    "dtype": "bfloat16",
}

VARIANTS = {
    "kimi-linear": ("kimi_linear", KIMI | PUBLISHED),
    "kimi-linear-all-sparse": ("kimi_linear", KIMI | PUBLISHED | {"first_k_dense_replace": 0}),
    "kimi-linear-unusual": ("kimi_linear", KIMI | GROUPS | UNUSUAL),
}

NOT_IN_LLAMA_CPP = ("kimi-linear-unusual",)
NOT_CONVERTIBLE = (
    *NOT_IN_LLAMA_CPP,
    "kimi-linear",
)  # transformers saves dense blocks under a name that the converter lacks
