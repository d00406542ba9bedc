"""OLMoE: routed experts, and one norm over all the query heads and another over all the key heads."""

from skerry.layers.decoder import Block, Decoder
from skerry.models import hyperparameters as hp
from skerry.models.architecture import Architecture
from skerry.models.builder import Builder
from skerry.models.settings import POSITIVE, Setting

CLIP = Setting("clip_qkv", "attention.clamp_kqv", POSITIVE)


def build(builder: Builder) -> Decoder:
    settings = builder.settings
    if clip := settings.peek(CLIP):
        settings.unsupported(f"{settings.key(CLIP)} = {clip:g}", "no clipping, as in the published OLMoE models")
    normalize = settings.get(hp.NORMALIZES_ROUTES, False)
    builder.llama_cpp_ignores(hp.NORMALIZES_ROUTES, normalize, assumes=False)

    def block(layer: int) -> Block:
        experts = builder.routed_experts(layer, routing=builder.routing(layer, normalize=normalize))
        return builder.block(layer, builder.attention(layer, norms="width"), experts)

    return builder.decoder(block)


ARCHITECTURE = Architecture(
    model_type="olmoe",
    gguf_name="olmoe",
    build=build,
    config_defaults={
        hp.VOCABULARY: 50304,
        hp.CONTEXT: 4096,
        hp.LAYERS: 16,
        hp.WIDTH: 2048,
        hp.FEEDFORWARD_WIDTH: 2048,
        hp.QUERY_HEADS: 16,
        hp.NORM_EPSILON: 1e-5,
        hp.TIED_HEAD: False,
        hp.ATTENTION_BIAS: False,
        hp.EXPERTS: 64,
        hp.ACTIVE_EXPERTS: 8,
    },
)
