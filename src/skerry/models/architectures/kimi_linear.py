"""Kimi Linear: delta attention in most layers and unrotated latent attention in the rest, with DeepSeek's experts."""

from dataclasses import replace

from skerry.formats import FORMATS
from skerry.layers.decoder import Block, Decoder, Layer
from skerry.layers.feedforward import Mlp
from skerry.models import delta, kimi_delta, names
from skerry.models import hyperparameters as hp
from skerry.models import latent_attention as latent
from skerry.models.architecture import Architecture
from skerry.models.architectures import deepseek_v2
from skerry.models.builder import Builder
from skerry.models.settings import FLAG, TEXT, Setting, list_of
from skerry.rules import SCHEMES, Match, Rule

UNROTATED = Setting("mla_use_nope", None, FLAG)
FEEDFORWARD_TYPES = Setting("mlp_layer_types", None, list_of(TEXT))

ROUTER_BIAS = replace(
    names.ROUTER_BIAS,
    huggingface="block_sparse_moe.gate.e_score_correction_bias",
    aliases=(names.ROUTER_BIAS.huggingface,),
)
SHARED_EXPERTS = names.shared_expert_names("block_sparse_moe.shared_experts", "mlp.shared_experts")
MLP = names.mlp_names("mlp", "block_sparse_moe")  # transformers saves dense blocks under the experts' name too


def build(builder: Builder) -> Decoder:
    settings, recurrent = builder.settings, kimi_delta.recurrent_layers(builder)
    settings.require(UNROTATED, True)
    settings.require(deepseek_v2.EXPERT_PERIOD, 1)
    kinds = settings.each_layer(FEEDFORWARD_TYPES, builder.layers) or ()
    dense = kinds.count("dense") if kinds else settings.get(hp.DENSE_LAYERS, 0)
    if set(kinds[dense:]) - {"sparse"}:
        settings.unsupported("this order of mlp_layer_types", "dense layers, then sparse ones")
    settings.record(hp.DENSE_LAYERS, dense)
    width, shared = settings.get(hp.EXPERT_WIDTH), settings.get(hp.SHARED_EXPERTS)
    normalize, scale = settings.get(hp.NORMALIZES_ROUTES, True), settings.get(hp.ROUTE_SCALE, 1.0)
    builder.llama_cpp_ignores(hp.NORMALIZES_ROUTES, normalize, assumes=True)
    builder.llama_cpp_ignores(latent.QUERY_RANK, settings.peek(latent.QUERY_RANK) or 0, assumes=0)
    if not shared:
        builder.llama_cpp_ignores(hp.SHARED_EXPERTS, shared)

    def feedforward(layer: int) -> Layer:
        if layer < dense:
            return Mlp(builder.feedforward(MLP, layer, ()))
        routing = builder.routing(layer, "sigmoid", normalize, scale, ROUTER_BIAS, group_rank=2)
        routed = builder.routed_experts(layer, names.SPARSE_ROUTER, names.SPARSE_EXPERTS, routing, width)
        return builder.with_shared_experts(layer, routed, width * shared, SHARED_EXPERTS)

    def block(layer: int) -> Block:
        if recurrent[layer]:
            return builder.block(layer, kimi_delta.delta_attention(builder, layer), feedforward(layer))
        return builder.block(layer, latent.latent_attention(builder, layer, rotates=False), feedforward(layer))

    decoder = builder.decoder(block)
    settings.record(kimi_delta.CACHED_HEADS, tuple(int(not each) for each in recurrent))  # replaces the single count
    return decoder


def quantization_rules(scheme: str) -> list[Rule]:
    usual, embedding = SCHEMES[scheme].name, Match(role="embedding")
    if usual in ("Q2_K", "Q3_K", "Q4_K"):
        return [
            Rule(match, FORMATS["Q6_K"]) for match in (embedding, Match(role="head"), Match("router", vector=False))
        ]
    return [Rule(embedding, FORMATS["Q8_0"])] if usual == "Q6_K" else []


ARCHITECTURE = Architecture(
    model_type="kimi_linear",
    gguf_name="kimi-linear",
    build=build,
    quantization_rules=quantization_rules,
    config_defaults={
        **deepseek_v2.ARCHITECTURE.config_defaults,
        hp.VOCABULARY: 163840,
        hp.CONTEXT: 1048576,
        hp.LAYERS: 27,
        hp.WIDTH: 2304,
        hp.FEEDFORWARD_WIDTH: 9216,
        hp.NORM_EPSILON: 1e-5,
        hp.DENSE_LAYERS: 1,
        hp.EXPERTS: 256,
        hp.ACTIVE_EXPERTS: 8,
        hp.EXPERT_WIDTH: 1024,
        hp.SHARED_EXPERTS: 1,
        hp.KEPT_GROUPS: 1,
        hp.ROUTE_SCALE: 2.446,
        latent.QUERY_RANK: None,
        delta.TAPS: 4,
        kimi_delta.HEADS: 32,
        kimi_delta.HEAD_SIZE: 128,
    },
)
