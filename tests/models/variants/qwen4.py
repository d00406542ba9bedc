"""Qwen4's mixtures: residual streams, n-gram embeddings and indexed attention."""

from tests.models.variants import hybrid

END_OF_TEXT = 222  # the tests' prompt has it several times


def initialize(name, tensor, generator):
    hybrid.initialize(name, tensor, generator)
    if ".ple.norm_" in name:
        tensor -= 1
    elif name.endswith("ngram_embedding.weight"):
        tensor.normal_(generator=generator)
    elif "hyper_connection" in name and tensor.ndim > 1:
        tensor *= 3


def wrapping(name, tensor, generator):
    """The multipliers that transformers chooses never overflow, but a file may hold any."""
    initialize(name, tensor, generator)
    if name.endswith("layer_multipliers"):
        tensor.random_(-(2**63), None, generator=generator)


QWEN4 = hybrid.HYBRID | {
    "initialize": initialize,
    "partial_rotary_factor": 0.25,
    "hc_count": 3,
    "hc_lowrank": 96,
    "output_gate_type": "sigmoid",
    "eos_token_id": END_OF_TEXT,
    "ple_layer_ids": [3],
    "heads_per_ngram": 3,
    "ngram_vocab_size_base": 200,
    "split_ngram_parts": 12,
    "indexer_n_heads": 12,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
}
UNUSUAL = {
    "initialize": wrapping,
    "output_gate_type": None,
    "norm_topk_prob": False,
    "eos_token_id": [END_OF_TEXT, 5],
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 90,
    "ngram_size": 4,
    "split_ngram_parts": 7,
}

VARIANTS = {
    "qwen4-exp": ("qwen4_exp_text", QWEN4),
    "qwen4-exp-wide-budget": ("qwen4_exp_text", QWEN4 | {"indexer_budget": 152}),
    "qwen4-exp-blocks-of-one": ("qwen4_exp_text", QWEN4 | {"indexer_compress_ratio": 1}),
    "qwen4-moe-two-tables": ("qwen4_moe_text", QWEN4 | UNUSUAL),
}

# Past the budget, llama.cpp reads up to a block more than transformers does. Its converter turns the index off.
NOT_IN_LLAMA_CPP = ("qwen4-exp", "qwen4-moe-two-tables")
NOT_CONVERTIBLE = (*NOT_IN_LLAMA_CPP, "qwen4-exp-blocks-of-one")
