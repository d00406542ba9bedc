"""OpenAI's gpt-oss: attention sinks, a window in every other layer, and biased experts whose activation clamps."""

from types import MappingProxyType

from skerry.formats import MXFP4, FloatFormat
from skerry.layers.decoder import Block, Decoder
from skerry.layers.feedforward import RoutedExperts
from skerry.models import hyperparameters as hp
from skerry.models import names, rope
from skerry.models.architecture import Architecture
from skerry.models.builder import Builder
from skerry.models.interleaved_experts import interleaved_experts, keeps_halves
from skerry.models.names import Name
from skerry.models.settings import MULTIPLIER, POSITIVE, Setting
from skerry.ops import Activation, Feedforward
from skerry.rules import SCHEMES, Match, Rule

SHARPNESS = Setting("swiglu_alpha", "swiglu_alpha", MULTIPLIER)
LIMIT = Setting("swiglu_limit", "swiglu_limit", POSITIVE)

ROUTER = Name("mlp.router", "ffn_gate_inp", "router")
YARN = MappingProxyType(
    {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
)


def build(builder: Builder) -> Decoder:
    settings = builder.settings
    width = settings.get(hp.FEEDFORWARD_WIDTH)
    settings.record(hp.EXPERT_WIDTH, width)
    for setting, usual in ((SHARPNESS, 1.702), (LIMIT, 7.0)):
        builder.llama_cpp_ignores(setting, round(settings.get(setting, usual), 6), assumes=usual)
    activation = Activation(settings.used[SHARPNESS], settings.used[LIMIT], up_offset=1.0)
    halves = keeps_halves(settings)

    def block(layer: int) -> Block:
        attention = builder.attention(layer, slides=lambda index: index % 2 == 0, sinks=True)
        routing = builder.routing(layer)
        router = builder.linear(ROUTER, layer, (routing.experts, builder.width), biased=True)
        gate, up, down = interleaved_experts(builder.tensors, layer, routing.experts, builder.width, width, halves)
        experts = RoutedExperts(router, routing, Feedforward(gate, up, down, activation))
        return builder.block(layer, attention, experts, feedforward_norm=names.POST_ATTENTION_NORM)

    return builder.decoder(block)


def quantization_rules(scheme: str) -> list[Rule]:
    """The experts were trained in MXFP4. Another integer format would only add error, and most would add size."""
    return [] if isinstance(SCHEMES[scheme], FloatFormat) else [Rule(Match(role="expert", stored=MXFP4), MXFP4)]


ARCHITECTURE = Architecture(
    model_type="gpt_oss",
    gguf_name="gpt-oss",
    build=build,
    quantization_rules=quantization_rules,
    experts_stay_fused=True,
    interleaves_experts=True,
    gguf_has_windows=True,
    gguf_defaults={rope.YARN_TRUNCATES: False, hp.WINDOW: 128},  # as in every published config
    config_defaults={
        hp.VOCABULARY: 201088,
        hp.CONTEXT: 131072,
        hp.LAYERS: 36,
        hp.WIDTH: 2880,
        hp.FEEDFORWARD_WIDTH: 2880,
        hp.QUERY_HEADS: 64,
        hp.CACHED_HEADS: 8,
        hp.HEAD_SIZE: 64,
        hp.WINDOW: 128,
        hp.NORM_EPSILON: 1e-5,
        hp.TIED_HEAD: False,
        hp.ATTENTION_BIAS: True,
        hp.EXPERTS: 128,
        hp.ACTIVE_EXPERTS: 4,
        rope.BASE: 150000.0,
        rope.NEW_TABLE: YARN,
    },
)
