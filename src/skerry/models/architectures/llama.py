"""Llama and the dense models that share its architecture, such as SmolLM2 and TinyLlama."""

from skerry.layers.decoder import Block, Decoder
from skerry.models import hyperparameters as hp
from skerry.models.architecture import Architecture
from skerry.models.builder import Builder
from skerry.models.settings import FLAG, Setting

MLP_BIAS = Setting("mlp_bias", None, FLAG)


def build(builder: Builder) -> Decoder:
    settings = builder.settings

    def block(layer: int) -> Block:
        return builder.block(layer, builder.attention(layer), builder.mlp(layer, settings.peek(MLP_BIAS)))

    return builder.decoder(block)


ARCHITECTURE = Architecture(
    model_type="llama",
    gguf_name="llama",
    build=build,
    gguf_interleaves=True,
    gguf_divides_frequencies=True,
    config_defaults={
        hp.VOCABULARY: 32000,
        hp.CONTEXT: 2048,
        hp.LAYERS: 32,
        hp.WIDTH: 4096,
        hp.FEEDFORWARD_WIDTH: 11008,
        hp.QUERY_HEADS: 32,
        hp.NORM_EPSILON: 1e-6,
        hp.TIED_HEAD: False,
        hp.ATTENTION_BIAS: False,
        MLP_BIAS: False,
    },
)
