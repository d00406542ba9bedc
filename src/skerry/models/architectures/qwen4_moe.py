"""The text model of Qwen4's mixtures. It is Qwen4-Exp with defaults for the index, and its GGUF files are the same."""

from dataclasses import replace

from skerry.models import indexed_attention as index
from skerry.models.architectures import qwen4_exp

ARCHITECTURE = replace(
    qwen4_exp.ARCHITECTURE,
    model_type="qwen4_moe",
    aliases=("qwen4_moe_text",),
    config_defaults={
        **qwen4_exp.ARCHITECTURE.config_defaults,
        index.HEADS: 4,
        index.HEAD_SIZE: 256,
        index.BUDGET: 2048,
        index.BLOCK: 4,
    },
)
