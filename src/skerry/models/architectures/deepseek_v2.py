"""DeepSeek-V2: latent attention, a few dense blocks, and then routed experts beside shared ones."""

from collections.abc import Callable

from skerry.layers.decoder import Block, Decoder, Layer
from skerry.models import hyperparameters as hp
from skerry.models import latent_attention as latent
from skerry.models.architecture import Architecture
from skerry.models.builder import Builder
from skerry.models.settings import SIZE, TEXT, Setting
from skerry.ops import Routing

SELECTION = Setting("topk_method", None, TEXT)
EXPERT_PERIOD = Setting("moe_layer_freq", None, SIZE)


def feedforward(builder: Builder, layer: int, routing: Callable[[int], Routing]) -> Layer:
    """The second half of a block, here and in the models that follow DeepSeek's."""
    settings = builder.settings
    settings.require(EXPERT_PERIOD, 1)
    width, shared = settings.get(hp.EXPERT_WIDTH), settings.get(hp.SHARED_EXPERTS, 0)
    if layer < settings.get(hp.DENSE_LAYERS, 0):
        return builder.mlp(layer)
    routed = builder.routed_experts(layer, routing=routing(layer), width=width)
    return builder.with_shared_experts(layer, routed, shared * width)


def decoder(builder: Builder, routing: Callable[[int], Routing], interleaved: bool = True) -> Decoder:
    def block(layer: int) -> Block:
        attention = latent.latent_attention(builder, layer, interleaved=interleaved)
        return builder.block(layer, attention, feedforward(builder, layer, routing))

    return builder.decoder(block)


def build(builder: Builder) -> Decoder:
    settings = builder.settings
    settings.require(SELECTION, "greedy", "group_limited_greedy")
    settings.require(hp.GATING, hp.SOFTMAX_GATING)
    if not settings.is_gguf:  # the authors' code, transformers and llama.cpp each do something else with it
        settings.require(hp.NORMALIZES_ROUTES, False)
    grouped = settings.is_gguf or settings.peek(SELECTION) == "group_limited_greedy"
    normalize, scale = settings.get(hp.NORMALIZES_ROUTES, False), settings.get(hp.ROUTE_SCALE, 1.0)

    def routing(layer: int) -> Routing:
        chosen = builder.routing(layer, "softmax", normalize, scale, None, 1 if grouped else None)
        if chosen.groups:  # it ranks them as V3 does
            builder.llama_cpp_ignores(SELECTION, "group_limited_greedy")
        return chosen

    return decoder(builder, routing)


ARCHITECTURE = Architecture(
    model_type="deepseek_v2",
    gguf_name="deepseek2",
    build=build,
    config_defaults={
        hp.VOCABULARY: 102400,
        hp.CONTEXT: 2048,
        hp.LAYERS: 32,
        hp.WIDTH: 4096,
        hp.FEEDFORWARD_WIDTH: 11008,
        hp.QUERY_HEADS: 32,
        hp.NORM_EPSILON: 1e-6,
        hp.EXPERTS: 64,
        hp.EXPERT_WIDTH: 1407,
        hp.SHARED_EXPERTS: 2,
        latent.QUERY_RANK: 1536,
        latent.LATENT_SIZE: 512,
        latent.OWN_SIZE: 128,
        latent.SHARED_SIZE: 64,
        latent.VALUE_SIZE: 128,
    },
)
