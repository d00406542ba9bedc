"""IBM's Granite MoE: Llama's attention, routed experts in every block, and four constant multipliers."""

from skerry.layers.decoder import Block, Decoder
from skerry.models import hyperparameters as hp
from skerry.models.architecture import Architecture
from skerry.models.architectures import llama
from skerry.models.builder import Builder
from skerry.models.names import Name, expert_names
from skerry.models.settings import MULTIPLIER, Setting

EMBEDDING_SCALE = Setting("embedding_multiplier", "embedding_scale", MULTIPLIER)
SCORE_SCALE = Setting("attention_multiplier", "attention.scale", MULTIPLIER)
BRANCH_SCALE = Setting("residual_multiplier", "residual_scale", MULTIPLIER)
LOGIT_DIVISOR = Setting("logits_scaling", "logit_scale", MULTIPLIER)

ROUTER = Name("block_sparse_moe.router.layer", "ffn_gate_inp", "router", also=("block_sparse_moe.router.weight",))
EXPERTS = expert_names("block_sparse_moe", gate_up="input_linear.weight", down="output_linear.weight")


def build(builder: Builder) -> Decoder:
    settings = builder.settings

    def block(layer: int) -> Block:
        attention = builder.attention(layer, settings.get(SCORE_SCALE, builder.head_size**-0.5))
        experts = builder.routed_experts(layer, ROUTER, EXPERTS)
        return builder.block(layer, attention, experts, settings.get(BRANCH_SCALE, 1.0))

    return builder.decoder(block, settings.get(EMBEDDING_SCALE, 1.0), 1 / settings.get(LOGIT_DIVISOR))


ARCHITECTURE = Architecture(
    model_type="granitemoe",
    gguf_name="granitemoe",
    build=build,
    experts_stay_fused=True,
    gguf_interleaves=True,
    gguf_divides_frequencies=True,
    config_defaults={
        **llama.ARCHITECTURE.config_defaults,
        hp.EXPERTS: 8,
        hp.ACTIVE_EXPERTS: 2,
        SCORE_SCALE: 1.0,
        LOGIT_DIVISOR: 1.0,
    },
)
