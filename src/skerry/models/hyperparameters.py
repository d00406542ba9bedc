"""The hyperparameters that architectures share. Those of the position encoding are in rope.py."""

from skerry.models.settings import FLAG, POSITIVE, SIZE, TEXT, Setting, count

VOCABULARY = Setting("vocab_size", "vocab_size", SIZE)
CONTEXT = Setting("max_position_embeddings", "context_length", SIZE)
LAYERS = Setting("num_hidden_layers", "block_count", count(4096))
WIDTH = Setting("hidden_size", "embedding_length", SIZE)
NORM_EPSILON = Setting("rms_norm_eps", "attention.layer_norm_rms_epsilon", POSITIVE)
TIED_HEAD = Setting("tie_word_embeddings", None, FLAG)

QUERY_HEADS = Setting("num_attention_heads", "attention.head_count", SIZE)
CACHED_HEADS = Setting("num_key_value_heads", "attention.head_count_kv", SIZE)
HEAD_SIZE = Setting("head_dim", "attention.key_length", SIZE)
VALUE_SIZE = Setting(None, "attention.value_length", SIZE)
ATTENTION_BIAS = Setting("attention_bias", None, FLAG)
CAUSAL = Setting("is_causal", "attention.causal", FLAG)
WINDOW = Setting("sliding_window", "attention.sliding_window", SIZE)
USES_WINDOW = Setting("use_sliding_window", None, FLAG)

FEEDFORWARD_WIDTH = Setting("intermediate_size", "feed_forward_length", SIZE)
ACTIVATION = Setting("hidden_act", "hidden_activation", TEXT)
EXPERTS = Setting("num_local_experts", "expert_count", count(65536))
ACTIVE_EXPERTS = Setting("num_experts_per_tok", "expert_used_count", SIZE)
