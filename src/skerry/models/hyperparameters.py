"""The hyperparameters that architectures share. Those of the position encoding are in rope.py."""

from skerry.models.settings import COUNT, FLAG, MULTIPLIER, POSITIVE, SIZE, TABLE, TEXT, Setting, count, list_of
from skerry.ops.limits import MOST_ACTIVE_EXPERTS, MOST_EXPERTS, MOST_HEAD_CHANNELS

VOCABULARY = Setting("vocab_size", "vocab_size", SIZE)
CONTEXT = Setting("max_position_embeddings", "context_length", SIZE, also=("model_max_length",))
LAYERS = Setting("num_hidden_layers", "block_count", count(1024))
PREDICTION_LAYERS = Setting("num_nextn_predict_layers", "nextn_predict_layers", count(64, 0), also=("num_mtp_layers",))
WIDTH = Setting("hidden_size", "embedding_length", SIZE)
NORM_EPSILON = Setting("rms_norm_eps", "attention.layer_norm_rms_epsilon", POSITIVE)
TIED_HEAD = Setting("tie_word_embeddings", None, FLAG)
LAYER_OVERRIDES = Setting("per_layer_config", None, TABLE)

QUERY_HEADS = Setting("num_attention_heads", "attention.head_count", SIZE)
CACHED_HEADS = Setting("num_key_value_heads", "attention.head_count_kv", SIZE)
HEAD_SIZE = Setting("head_dim", "attention.key_length", count(MOST_HEAD_CHANNELS))
VALUE_SIZE = Setting(None, "attention.value_length", SIZE)
ATTENTION_BIAS = Setting("attention_bias", None, FLAG)
CAUSAL = Setting("is_causal", "attention.causal", FLAG)
WINDOW = Setting("sliding_window", "attention.sliding_window", COUNT)
USES_WINDOW = Setting("use_sliding_window", None, FLAG)
LAYER_TYPES = Setting("layer_types", None, list_of(TEXT))
SLIDING_LAYERS = Setting(None, "attention.sliding_window_pattern", list_of(FLAG))

FEEDFORWARD_WIDTH = Setting("intermediate_size", "feed_forward_length", SIZE)
ACTIVATION = Setting("hidden_act", "hidden_activation", TEXT)
EXPERTS = Setting("num_local_experts", "expert_count", count(MOST_EXPERTS), also=("num_experts", "n_routed_experts"))
ACTIVE_EXPERTS = Setting(
    "num_experts_per_tok", "expert_used_count", count(MOST_ACTIVE_EXPERTS), also=("num_experts_per_token",)
)
EXPERT_WIDTH = Setting("moe_intermediate_size", "expert_feed_forward_length", SIZE)
SHARED_EXPERTS = Setting("n_shared_experts", "expert_shared_count", count(4096, 0), also=("num_shared_experts",))
SHARED_WIDTH = Setting("shared_expert_intermediate_size", "expert_shared_feed_forward_length", SIZE)
DENSE_LAYERS = Setting("first_k_dense_replace", "leading_dense_block_count", COUNT)
NORMALIZES_ROUTES = Setting("norm_topk_prob", "expert_weights_norm", FLAG, also=("moe_renormalize",))
ROUTE_SCALE = Setting("routed_scaling_factor", "expert_weights_scale", MULTIPLIER)
EXPERT_GROUPS = Setting("n_group", "expert_group_count", SIZE, also=("num_expert_group",))
KEPT_GROUPS = Setting("topk_group", "expert_group_used_count", SIZE)
SCORES = Setting("scoring_func", None, TEXT, also=("moe_router_activation_func",))
GATING = Setting(None, "expert_gating_func", SIZE)
SOFTMAX_GATING, SIGMOID_GATING = 1, 2
