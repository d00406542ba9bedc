"""The architectures that are made of grouped-query attention, MLPs and experts."""

from tests.models.variants.llama import YARN

EXPERTS = {"num_local_experts": 7, "num_experts_per_tok": 3}
QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 96}
QWEN2_MOE = QWEN_EXPERTS | {"shared_expert_intermediate_size": 224}
QWEN3_MOE = QWEN_EXPERTS | {"head_dim": 80, "num_key_value_heads": 1, "norm_topk_prob": True}
WINDOWS = {"use_sliding_window": True, "sliding_window": 41, "max_window_layers": 1}
OLMOE = {"num_experts": 7, "num_experts_per_tok": 3, "num_key_value_heads": 4, "rms_norm_eps": 1e-5}
GLM = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 96, "head_dim": 48}
GLM |= {"attention_bias": True, "routed_scaling_factor": 2.5}
MINIMAX = EXPERTS | {"head_dim": 48, "rotary_dim": 24, "bos_token_id": 1, "eos_token_id": 2}
GPT_OSS = EXPERTS | {"head_dim": 48, "sliding_window": 41, "rope_scaling": YARN | {"truncate": False}}


def past_the_clamps(name, tensor, generator):
    if name.endswith("gate_up_proj"):
        tensor *= 5
    if name.endswith("down_proj"):
        tensor /= 16
    if name.endswith("sinks"):
        tensor.normal_(2, 2, generator=generator)


GPT_OSS["initialize"] = past_the_clamps

# The seeds keep every router clear of a tie, which rounding could break either way.
VARIANTS = {
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2-moe": ("qwen2_moe", QWEN2_MOE | {"seed": 2}),
    "qwen2-moe-windows-dense-layers": ("qwen2_moe", QWEN2_MOE | WINDOWS | {"decoder_sparse_step": 2}),
    "qwen3": ("qwen3", {"head_dim": 48}),
    "qwen3-windows-biases": ("qwen3", WINDOWS | {"head_dim": 48, "attention_bias": True}),
    "qwen3-moe": ("qwen3_moe", QWEN3_MOE | {"rope_scaling": YARN, "seed": 4}),
    "qwen3-moe-unusual": (
        "qwen3_moe",
        QWEN3_MOE
        | WINDOWS
        | {"mlp_only_layers": [1], "norm_topk_prob": False, "rope_scaling": YARN | {"truncate": False, "beta_fast": 8}},
    ),
    "mixtral": ("mixtral", EXPERTS),
    "olmoe": ("olmoe", OLMOE | {"seed": 1, "eos_token_id": 2}),
    "glm4-moe": (
        "glm4_moe",
        GLM | {"use_qk_norm": True, "n_group": 4, "topk_group": 2, "n_shared_experts": 2, "seed": 1},
    ),
    "glm4-moe-air-yarn": ("glm4_moe", GLM | {"norm_topk_prob": False, "rope_scaling": YARN}),
    "minimax-m2": ("minimax_m2", MINIMAX | {"seed": 1}),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "gpt-oss-truncated": ("gpt_oss", GPT_OSS | {"rope_scaling": YARN, "dtype": "bfloat16"}),
}

_BEYOND_LLAMA_CPP = ("qwen2-moe-windows-dense-layers", "qwen3-windows-biases", "qwen3-moe-unusual")
NOT_CONVERTIBLE = (*_BEYOND_LLAMA_CPP, "gpt-oss-truncated")  # the converter does not store YaRN's `truncate`
NOT_IN_LLAMA_CPP = (*_BEYOND_LLAMA_CPP, "gpt-oss")  # and llama.cpp always truncates
