"""DeepSeek-V3 and Kimi K2: DeepSeek-V2's blocks, routed by sigmoid scores with a bias that only selects."""

from functools import partial

from skerry.layers.decoder import Decoder
from skerry.models import hyperparameters as hp
from skerry.models import names
from skerry.models.architecture import Architecture
from skerry.models.architectures import deepseek_v2
from skerry.models.builder import Builder
from skerry.models.settings import FLAG, Setting, Settings
from skerry.ops import Routing

INTERLEAVES = Setting("rope_interleave", None, FLAG)


def routing(builder: Builder, layer: int) -> Routing:
    normalize, scale = builder.settings.get(hp.NORMALIZES_ROUTES, False), builder.settings.get(hp.ROUTE_SCALE, 1.0)
    return builder.routing(layer, "sigmoid", normalize, scale, names.ROUTER_BIAS, group_rank=2)


def build(builder: Builder) -> Decoder:
    settings = builder.settings
    settings.require(deepseek_v2.SELECTION, "noaux_tc")
    settings.record(hp.GATING, hp.SIGMOID_GATING)
    return deepseek_v2.decoder(builder, partial(routing, builder), settings.get(INTERLEAVES, settings.is_gguf))


def claims_gguf(settings: Settings) -> bool:
    """The converter states no gating if config.json does not, but only this generation normalizes its routes."""
    gating = settings.peek(hp.GATING)
    return gating == hp.SIGMOID_GATING if gating else bool(settings.peek(hp.NORMALIZES_ROUTES))


ARCHITECTURE = Architecture(
    model_type="deepseek_v3",
    gguf_name="deepseek2",
    build=build,
    aliases=("kimi_k2",),
    claims_gguf=claims_gguf,
    config_defaults={
        **deepseek_v2.ARCHITECTURE.config_defaults,
        hp.VOCABULARY: 129280,
        hp.CONTEXT: 4096,
        hp.LAYERS: 61,
        hp.WIDTH: 7168,
        hp.FEEDFORWARD_WIDTH: 18432,
        hp.QUERY_HEADS: 128,
        hp.PREDICTION_LAYERS: 1,
        hp.DENSE_LAYERS: 3,
        hp.EXPERTS: 256,
        hp.ACTIVE_EXPERTS: 8,
        hp.EXPERT_WIDTH: 2048,
        hp.SHARED_EXPERTS: 1,
        hp.EXPERT_GROUPS: 8,
        hp.KEPT_GROUPS: 4,
        hp.NORMALIZES_ROUTES: True,
        hp.ROUTE_SCALE: 2.5,
        INTERLEAVES: True,
    },
)
