"""GLM-4.5 to 4.7: partly rotated heads, a few dense layers, then DeepSeek-V3's routing and shared experts."""

from functools import partial

from skerry.layers.decoder import Block, Decoder
from skerry.models import hyperparameters as hp
from skerry.models import names, rope
from skerry.models.architecture import Architecture
from skerry.models.architectures import deepseek_v2, deepseek_v3
from skerry.models.builder import Builder
from skerry.models.settings import FLAG, Setting

HEAD_NORMS = Setting("use_qk_norm", None, FLAG)


def build(builder: Builder) -> Decoder:
    def block(layer: int) -> Block:
        normed = builder.settings.get(HEAD_NORMS, builder.tensors.has(names.QUERY_NORM, layer))
        attention = builder.attention(layer, output_biased=False, norms="head" if normed else None)
        feedforward = deepseek_v2.feedforward(builder, layer, partial(deepseek_v3.routing, builder))
        return builder.block(layer, attention, feedforward, feedforward_norm=names.POST_ATTENTION_NORM)

    return builder.decoder(block)


ARCHITECTURE = Architecture(
    model_type="glm4_moe",
    gguf_name="glm4moe",
    build=build,
    partial_rotation=True,
    config_defaults={
        hp.VOCABULARY: 151552,
        hp.CONTEXT: 131072,
        hp.LAYERS: 46,
        hp.PREDICTION_LAYERS: 1,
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
    },
)
