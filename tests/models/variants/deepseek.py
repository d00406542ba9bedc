"""DeepSeek-V2 and V3."""

SHAPES = {
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-6,  # llama.cpp gives it to the latents' norms too
    "kv_lora_rank": 72,
    "q_lora_rank": 56,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 12,
    "v_head_dim": 24,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 80,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.5,
}
GROUPS = {"n_group": 4, "topk_group": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}

VARIANTS = {
    "deepseek-v2-lite": (
        "deepseek_v2",
        SHAPES | {"q_lora_rank": None, "rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    ),
    "deepseek-v2-groups": ("deepseek_v2", SHAPES | GROUPS | {"topk_method": "group_limited_greedy"}),
    "deepseek-v3": ("deepseek_v3", SHAPES | GROUPS | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
    "deepseek-v3-halves": (
        "deepseek_v3",
        SHAPES | GROUPS | {"rope_interleave": False, "rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
    ),
}

NOT_CONVERTIBLE = ("deepseek-v3-halves",)
NOT_IN_LLAMA_CPP = ("deepseek-v2-groups",)  # it ranks every group as V3 does
