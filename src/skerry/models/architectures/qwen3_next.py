"""Qwen3-Next: delta attention in most layers and gated attention in the rest, with a gated shared expert."""

from skerry.layers.decoder import Block, Decoder, Layer
from skerry.models import delta, names, rope
from skerry.models import hyperparameters as hp
from skerry.models.architecture import Architecture
from skerry.models.architectures import qwen2_moe
from skerry.models.builder import Builder


def hybrid_decoder(builder: Builder, fused: bool) -> Decoder:
    builder.settings.require(delta.OUTPUT_GATE, "silu", "swish")
    recurrent = delta.recurrent_layers(builder)

    def block(layer: int) -> Block:
        attention: Layer
        if recurrent[layer]:
            attention = delta.delta_attention(builder, layer, fused=fused)
        else:
            attention = builder.attention(layer, norms="head", gated=True)
        experts = qwen2_moe.feedforward(builder, layer, shared=True)
        return builder.block(layer, attention, experts, feedforward_norm=names.POST_ATTENTION_NORM)

    return builder.decoder(block)


def build(builder: Builder) -> Decoder:
    return hybrid_decoder(builder, fused=True)


ARCHITECTURE = Architecture(
    model_type="qwen3_next",
    gguf_name="qwen3next",
    build=build,
    zero_centred_norms=True,
    partial_rotation=True,
    gguf_defaults={hp.NORMALIZES_ROUTES: True},
    config_defaults={
        hp.VOCABULARY: 151936,
        hp.CONTEXT: 32768,
        hp.LAYERS: 48,
        hp.WIDTH: 2048,
        hp.NORM_EPSILON: 1e-6,
        hp.TIED_HEAD: False,
        hp.QUERY_HEADS: 16,
        hp.CACHED_HEADS: 2,
        hp.HEAD_SIZE: 256,
        hp.ATTENTION_BIAS: False,
        rope.FRACTION: 0.25,
        delta.TAPS: 4,
        delta.KEY_HEADS: 16,
        delta.VALUE_HEADS: 32,
        delta.KEY_SIZE: 128,
        delta.VALUE_SIZE: 128,
        hp.FEEDFORWARD_WIDTH: 5632,
        hp.EXPERTS: 512,
        hp.ACTIVE_EXPERTS: 10,
        hp.EXPERT_WIDTH: 512,
        hp.SHARED_WIDTH: 512,
        hp.NORMALIZES_ROUTES: True,
    },
)
