"""MiniMax-M2: norms over all query and all key heads, partly rotated heads, and biased sigmoid routing."""

from skerry.layers.decoder import Block, Decoder
from skerry.models import hyperparameters as hp
from skerry.models import names, rope
from skerry.models.architecture import Architecture
from skerry.models.builder import Builder
from skerry.models.names import Name

ROUTER_BIAS = Name(
    "block_sparse_moe.e_score_correction_bias", "exp_probs_b.bias", "router", aliases=("mlp.e_score_correction_bias",)
)


def build(builder: Builder) -> Decoder:
    builder.settings.record(hp.EXPERT_WIDTH, builder.settings.get(hp.FEEDFORWARD_WIDTH))

    def block(layer: int) -> Block:
        attention = builder.attention(layer, biased=False, output_biased=False, norms="width")
        routing = builder.routing(layer, "sigmoid", bias=ROUTER_BIAS)
        experts = builder.routed_experts(layer, names.SPARSE_ROUTER, names.SPARSE_EXPERTS, routing)
        return builder.block(layer, attention, experts)

    return builder.decoder(block)


ARCHITECTURE = Architecture(
    model_type="minimax_m2",
    gguf_name="minimax-m2",
    build=build,
    partial_rotation=True,
    config_defaults={
        hp.VOCABULARY: 200064,
        hp.CONTEXT: 196608,
        hp.LAYERS: 62,
        hp.WIDTH: 3072,
        hp.FEEDFORWARD_WIDTH: 1536,
        hp.QUERY_HEADS: 48,
        hp.CACHED_HEADS: 8,
        hp.HEAD_SIZE: 128,
        hp.NORM_EPSILON: 1e-6,
        hp.TIED_HEAD: False,
        hp.EXPERTS: 256,
        hp.ACTIVE_EXPERTS: 8,
        rope.BASE: 5e6,
    },
)
