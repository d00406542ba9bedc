"""GLM-4.5 to 4.7: partly rotated heads, a few dense layers, then DeepSeek-V3's routing and shared experts."""

from types import MappingProxyType

from skerry.layers.decoder import Block, Decoder, Layer
from skerry.models import hyperparameters as hp
from skerry.models import names, rope
from skerry.models.architecture import Architecture
from skerry.models.builder import Builder
from skerry.models.settings import FLAG, Setting

HEAD_NORMS = Setting("use_qk_norm", None, FLAG)


def build(builder: Builder) -> Decoder:
    settings = builder.settings

    def feedforward(layer: int) -> Layer:
        if layer < settings.get(hp.DENSE_LAYERS, 0):
            return builder.mlp(layer)
        normalize, scale = settings.get(hp.NORMALIZES_ROUTES, False), settings.get(hp.ROUTE_SCALE, 1.0)
        routing = builder.routing(layer, "sigmoid", normalize, scale, names.ROUTER_BIAS, group_rank=2)
        width, shared = settings.get(hp.EXPERT_WIDTH), settings.get(hp.SHARED_EXPERTS)
        routed = builder.routed_experts(layer, routing=routing, width=width)
        return builder.with_shared_experts(layer, routed, shared * width)

    def block(layer: int) -> Block:
        normed = settings.get(HEAD_NORMS, builder.tensors.has(names.QUERY_NORM, layer))
        attention = builder.attention(layer, output_biased=False, norms="head" if normed else None)
        return builder.block(layer, attention, feedforward(layer), feedforward_norm=names.POST_ATTENTION_NORM)

    return builder.decoder(block)


ARCHITECTURE = Architecture(
    model_type="glm4_moe",
    gguf_name="glm4moe",
    build=build,
    partial_rotation=True,
    config_defaults=MappingProxyType(
        {
            hp.VOCABULARY: 151552,
            hp.CONTEXT: 131072,
            hp.LAYERS: 46,
            hp.WIDTH: 4096,
            hp.FEEDFORWARD_WIDTH: 10944,
            hp.QUERY_HEADS: 96,
            hp.CACHED_HEADS: 8,
            hp.NORM_EPSILON: 1e-5,
            hp.TIED_HEAD: False,
            hp.ATTENTION_BIAS: False,
            hp.EXPERTS: 128,
            hp.ACTIVE_EXPERTS: 8,
            hp.EXPERT_WIDTH: 1408,
            hp.SHARED_EXPERTS: 1,
            hp.DENSE_LAYERS: 1,
            hp.KEPT_GROUPS: 1,
            hp.NORMALIZES_ROUTES: True,
            HEAD_NORMS: False,
            rope.FRACTION: 0.5,
        }
    ),
)
