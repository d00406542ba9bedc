"""Qwen1.5-MoE and Qwen2-MoE: Qwen2's attention, with routed experts and a gated shared one in most layers."""

from skerry.layers.decoder import Block, Decoder, Layer
from skerry.models import hyperparameters as hp
from skerry.models import names
from skerry.models.architecture import Architecture
from skerry.models.architectures import qwen2
from skerry.models.builder import Builder
from skerry.models.settings import COUNT, FLAG, SIZE, Setting, list_of

QKV_BIAS = Setting("qkv_bias", None, FLAG)
SPARSE_STEP = Setting("decoder_sparse_step", None, SIZE)
MLP_LAYERS = Setting("mlp_only_layers", None, list_of(COUNT))


def feedforward(builder: Builder, layer: int, shared: bool) -> Layer:
    """The second half of a block in any of Qwen's MoE models."""
    settings = builder.settings
    if settings.is_gguf:
        dense = builder.tensors.has(names.MLP.down, layer)
    else:
        dense = layer in (settings.peek(MLP_LAYERS) or ()) or (layer + 1) % settings.get(SPARSE_STEP, 1) != 0
    if dense:
        builder.llama_cpp_lacks("dense layers")
        return builder.mlp(layer)
    normalize, usual = settings.get(hp.NORMALIZES_ROUTES), builder.architecture.gguf_defaults.get(hp.NORMALIZES_ROUTES)
    builder.llama_cpp_ignores(hp.NORMALIZES_ROUTES, normalize, assumes=usual)
    routing = builder.routing(layer, normalize=normalize)
    # The first GGUF files of these models state neither width.
    width = settings.get(hp.EXPERT_WIDTH, builder.tensors.rows(names.EXPERTS.up, layer))
    routed = builder.routed_experts(layer, routing=routing, width=width)
    if not shared:
        return routed
    width = settings.get(hp.SHARED_WIDTH, builder.tensors.rows(names.GATED_SHARED_EXPERT.up, layer))
    return builder.with_shared_experts(layer, routed, width, names.GATED_SHARED_EXPERT, names.SHARED_EXPERT_GATE)


def build(builder: Builder) -> Decoder:
    settings = builder.settings

    def slides(layer: int) -> bool:
        return layer % 2 == 0 and layer < (settings.peek(qwen2.WINDOW_BOUNDARY) or 0)

    def block(layer: int) -> Block:
        attention = builder.attention(layer, biased=settings.peek(QKV_BIAS), output_biased=False, slides=slides)
        return builder.block(layer, attention, feedforward(builder, layer, shared=True))

    return builder.decoder(block)


ARCHITECTURE = Architecture(
    model_type="qwen2_moe",
    gguf_name="qwen2moe",
    build=build,
    gguf_defaults={hp.NORMALIZES_ROUTES: False},
    config_defaults={
        **qwen2.ARCHITECTURE.config_defaults,
        hp.LAYERS: 24,
        hp.WIDTH: 2048,
        hp.FEEDFORWARD_WIDTH: 5632,
        hp.QUERY_HEADS: 16,
        hp.CACHED_HEADS: 16,
        hp.EXPERTS: 60,
        hp.ACTIVE_EXPERTS: 4,
        hp.EXPERT_WIDTH: 1408,
        hp.SHARED_WIDTH: 5632,
        hp.NORMALIZES_ROUTES: False,
        QKV_BIAS: True,
    },
)
