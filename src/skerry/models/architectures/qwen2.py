"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values, and windows in the later layers if asked for."""

from collections.abc import Callable

from skerry.layers.decoder import Block, Decoder
from skerry.models import hyperparameters as hp
from skerry.models.architecture import Architecture
from skerry.models.builder import Builder
from skerry.models.settings import COUNT, Setting

WINDOW_BOUNDARY = Setting("max_window_layers", None, COUNT)


def later_layers(builder: Builder) -> Callable[[int], bool]:
    return lambda layer: layer >= (builder.settings.peek(WINDOW_BOUNDARY) or 0)


def build(builder: Builder) -> Decoder:
    def block(layer: int) -> Block:
        attention = builder.attention(layer, biased=True, output_biased=False, slides=later_layers(builder))
        return builder.block(layer, attention, builder.mlp(layer))

    return builder.decoder(block)


ARCHITECTURE = Architecture(
    model_type="qwen2",
    gguf_name="qwen2",
    build=build,
    config_defaults={
        hp.VOCABULARY: 151936,
        hp.CONTEXT: 32768,
        hp.LAYERS: 32,
        hp.WIDTH: 4096,
        hp.FEEDFORWARD_WIDTH: 22016,
        hp.QUERY_HEADS: 32,
        hp.CACHED_HEADS: 32,
        hp.NORM_EPSILON: 1e-6,
        hp.TIED_HEAD: False,
        hp.USES_WINDOW: False,
        hp.WINDOW: 4096,
        WINDOW_BOUNDARY: 28,
    },
)
