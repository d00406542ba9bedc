"""Mixtral: Llama with routed experts in every block. GGUF files call it `llama`."""

from skerry.layers.decoder import Block, Decoder
from skerry.models import hyperparameters as hp
from skerry.models import names, rope
from skerry.models.architecture import Architecture
from skerry.models.builder import Builder


def build(builder: Builder) -> Decoder:
    def block(layer: int) -> Block:
        attention = builder.attention(layer, biased=False, output_biased=False, slides=lambda _: True)
        return builder.block(layer, attention, builder.routed_experts(layer, names.SPARSE_ROUTER, names.SPARSE_EXPERTS))

    return builder.decoder(block)


ARCHITECTURE = Architecture(
    model_type="mixtral",
    gguf_name="llama",
    build=build,
    claims_gguf=lambda settings: settings.peek(hp.EXPERTS) is not None,
    gguf_interleaves=True,
    gguf_divides_frequencies=True,
    config_defaults={
        hp.VOCABULARY: 32000,
        hp.CONTEXT: 131072,
        hp.LAYERS: 32,
        hp.WIDTH: 4096,
        hp.FEEDFORWARD_WIDTH: 14336,
        hp.QUERY_HEADS: 32,
        hp.CACHED_HEADS: 8,
        hp.NORM_EPSILON: 1e-5,
        hp.TIED_HEAD: False,
        hp.EXPERTS: 8,
        hp.ACTIVE_EXPERTS: 2,
        rope.BASE: 1e6,
    },
)
