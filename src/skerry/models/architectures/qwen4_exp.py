"""The text model of Qwen4-Exp: Qwen3.5 on gated residual streams, with indexed attention and n-gram embeddings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from skerry.formats import BF16, F16, F32
from skerry.layers.decoder import Decoder, Layer
from skerry.layers.streams import StreamBlock
from skerry.models import delta, indexed_attention, ngrams, rope, streams
from skerry.models import hyperparameters as hp
from skerry.models.architectures import qwen2_moe, qwen3_5_moe
from skerry.models.builder import Builder
from skerry.rules import Match, Rule


def _gate_function(builder: Builder) -> Literal["sigmoid", "silu"]:
    settings = builder.settings
    name = settings.get(delta.OUTPUT_GATE, "sigmoid" if settings.is_gguf else "silu")
    if name not in ("sigmoid", "silu"):
        settings.unsupported(f"the output gate {name}", "sigmoid, silu")
    builder.llama_cpp_ignores(delta.OUTPUT_GATE, name, assumes="sigmoid")
    return "sigmoid" if name == "sigmoid" else "silu"


def build(builder: Builder) -> Decoder:
    recurrent = delta.recurrent_layers(builder, ("full_attention", "indexed_attention"))
    block_sizes, embeddings = indexed_attention.block_sizes(builder, recurrent), ngrams.ngram_layers(builder, recurrent)

    def block(layer: int) -> StreamBlock:
        attention: Layer
        if recurrent[layer]:
            attention = delta.delta_attention(builder, layer, gate_function=_gate_function(builder))
        else:
            attention = indexed_attention.indexed_attention(builder, layer, block_sizes[layer])
        return StreamBlock(
            embeddings.get(layer),
            streams.branch(builder, streams.ATTENTION, layer, attention),
            streams.branch(builder, streams.FEEDFORWARD, layer, qwen2_moe.feedforward(builder, layer, shared=True)),
        )

    decoder = streams.decoder(builder, block)
    qwen3_5_moe.record_sections(builder)
    return indexed_attention.within_index(builder, decoder)


def quantization_rules(scheme: str) -> Sequence[Rule]:
    """As in llama-quantize, the index is not rounded: a small error there changes which tokens are read."""
    index = Match(gguf_name="*.indexer.?_proj.weight")
    return [*(Rule(replace(index, stored=format), format) for format in (F32, BF16)), Rule(index, F16)]


ARCHITECTURE = replace(
    qwen3_5_moe.ARCHITECTURE,
    model_type="qwen4_exp",
    aliases=("qwen4_exp_text",),
    gguf_name="qwen4exp",
    build=build,
    quantization_rules=quantization_rules,
    config_defaults={
        **qwen3_5_moe.ARCHITECTURE.config_defaults,
        rope.FRACTION: 1.0,
        hp.EXPERTS: 512,
        hp.ACTIVE_EXPERTS: 10,
        streams.STREAMS: 4,
        streams.RANK: 320,
        ngrams.LONGEST: 3,
        ngrams.HEADS: 8,
        ngrams.TAPS: 4,
    },
)
