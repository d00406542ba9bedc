"""Qwen3-MoE, such as Qwen3-30B-A3B: Qwen3's attention, and routed experts with no shared one."""

from skerry.layers.decoder import Block, Decoder
from skerry.models import hyperparameters as hp
from skerry.models.architecture import Architecture
from skerry.models.architectures import qwen2, qwen2_moe
from skerry.models.builder import Builder


def build(builder: Builder) -> Decoder:
    def block(layer: int) -> Block:
        attention = builder.attention(layer, norms="head", slides=lambda _: True)
        return builder.block(layer, attention, qwen2_moe.feedforward(builder, layer, shared=False))

    return builder.decoder(block)


ARCHITECTURE = Architecture(
    model_type="qwen3_moe",
    gguf_name="qwen3moe",
    build=build,
    gguf_defaults={hp.NORMALIZES_ROUTES: True},
    config_defaults={
        **qwen2.ARCHITECTURE.config_defaults,
        hp.LAYERS: 24,
        hp.WIDTH: 2048,
        hp.FEEDFORWARD_WIDTH: 6144,
        hp.CACHED_HEADS: 4,
        hp.ATTENTION_BIAS: False,
        hp.EXPERTS: 128,
        hp.ACTIVE_EXPERTS: 8,
        hp.EXPERT_WIDTH: 768,
        hp.NORMALIZES_ROUTES: False,
    },
)
