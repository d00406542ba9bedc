"""Qwen3: Qwen2 with a norm on each query and key head in place of the biases."""

from skerry.layers.decoder import Block, Decoder
from skerry.models import hyperparameters as hp
from skerry.models.architecture import Architecture
from skerry.models.architectures import qwen2
from skerry.models.builder import Builder


def build(builder: Builder) -> Decoder:
    def block(layer: int) -> Block:
        attention = builder.attention(layer, norms="head", slides=qwen2.later_layers(builder))
        return builder.block(layer, attention, builder.mlp(layer))

    return builder.decoder(block)


ARCHITECTURE = Architecture(
    model_type="qwen3",
    gguf_name="qwen3",
    build=build,
    config_defaults={**qwen2.ARCHITECTURE.config_defaults, hp.HEAD_SIZE: 128, hp.ATTENTION_BIAS: False},
)
