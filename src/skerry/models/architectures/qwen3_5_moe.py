"""The text model of Qwen3.5's mixtures. It is Qwen3-Next with the delta attention's projections stored apart."""

from dataclasses import replace

from skerry.layers.decoder import Decoder
from skerry.models import hyperparameters as hp
from skerry.models import rope
from skerry.models.architectures import qwen3_next
from skerry.models.builder import Builder


def record_sections(builder: Builder) -> None:
    """llama.cpp needs to know how images share out the rotation, even for text."""
    if not (builder.rope and rope.SECTIONS in builder.rope.gguf_settings):
        pairs = len(builder.rope.frequencies) if builder.rope else 1
        builder.settings.record(rope.SECTIONS, ((pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0))


def build(builder: Builder) -> Decoder:
    if builder.settings.peek(hp.NORMALIZES_ROUTES) is False:  # transformers and llama.cpp would both ignore it
        builder.settings.unsupported(f"{builder.settings.key(hp.NORMALIZES_ROUTES)} = false", "true")
    decoder = qwen3_next.hybrid_decoder(builder, fused=False)
    record_sections(builder)
    return decoder


ARCHITECTURE = replace(
    qwen3_next.ARCHITECTURE,
    model_type="qwen3_5_moe",
    aliases=("qwen3_5_moe_text",),
    gguf_name="qwen35moe",
    build=build,
    config_defaults={
        **qwen3_next.ARCHITECTURE.config_defaults,
        hp.VOCABULARY: 248320,
        hp.LAYERS: 40,
        hp.FEEDFORWARD_WIDTH: None,
        hp.EXPERTS: 256,
        hp.ACTIVE_EXPERTS: 8,
    },
)
