"""Llama and Granite, with every position encoding."""

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}

VARIANTS = {
    "llama": ("llama", {}),
    "granite": ("granitemoe", {}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-wide-heads-one-cached": ("llama", {"head_dim": 80, "num_key_value_heads": 1}),
    "llama-tied-all-cached": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "llama-bfloat16": ("llama", {"dtype": "bfloat16"}),
    "llama-linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
    "llama-llama3": ("llama", {"rope_scaling": LLAMA3}),
    "llama-yarn": ("llama", {"rope_scaling": YARN}),
    "llama-yarn-tuned": ("llama", {"rope_scaling": YARN | {"beta_fast": 8, "beta_slow": 2, "attention_factor": 1.3}}),
    "llama-yarn-untruncated": ("llama", {"rope_scaling": YARN | {"truncate": False}}),
    "llama-yarn-mscale": ("llama", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    "granite-biases-untied": ("granitemoe", {"attention_bias": True, "tie_word_embeddings": False}),
    "granite-float16-one-active": ("granitemoe", {"dtype": "float16", "num_experts_per_tok": 1}),
}

NOT_CONVERTIBLE = ("llama-yarn-untruncated", "llama-yarn-mscale")
