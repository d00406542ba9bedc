"""Builds gated residual streams: the branches of a block, and the decoder around the blocks."""

from collections.abc import Callable
from dataclasses import replace

from skerry.layers.decoder import Decoder, Head, Layer, StreamMixer
from skerry.layers.streams import Branch
from skerry.models.builder import Builder
from skerry.models.names import Name
from skerry.models.settings import SIZE, Setting, count
from skerry.ops import Linear, Norm

STREAMS = Setting("hc_count", "hyper_connection.count", count(64, least=2))
RANK = Setting("hc_lowrank", "hyper_connection.low_rank", SIZE)

# The module of each connection, and how the names of its tensors start in GGUF.
ATTENTION = Name("attn_hyper_connection", "hc_attn", "streams")
FEEDFORWARD = Name("mlp_hyper_connection", "hc_ffn", "streams")
_HEAD = Name("model.hyper_connection_mixer", "output_hc", "streams")


def stream_norm(builder: Builder, name: Name, layer: int | None) -> Norm:
    return builder.norm(name, layer, builder.settings.get(STREAMS) * builder.width, group=builder.width)


def branch(builder: Builder, module: Name, layer: int, inner: Layer) -> Branch:
    norm, mixer = _reader(builder, module, layer)
    name, streams = _within(module, "block_inject_weight", "inject"), mixer.streams
    shares = builder.tensors.weight(name, layer, (streams, streams * builder.width))
    return Branch(norm, mixer, Linear(shares, scale=1 / streams), inner)


def decoder(builder: Builder, block: Callable[[int], Layer]) -> Decoder:
    norm, mixer = _reader(builder, _HEAD, None)
    plain = builder.decoder(block, head_norm=norm)
    embed, head = replace(plain.embed, streams=mixer.streams), Head(norm, plain.head.projection, mixer)
    return replace(plain, embed=embed, head=head)


def _reader(builder: Builder, module: Name, layer: int | None) -> tuple[Norm, StreamMixer]:
    streams, rank = builder.settings.get(STREAMS), builder.settings.get(RANK)
    norm = stream_norm(builder, replace(_within(module, "hc_norm", "norm"), role="norm"), layer)
    down = builder.tensors.weight(_within(module, "input_mix_weight_down", "down"), layer, (rank, norm.weight.size))
    up = builder.tensors.weight(_within(module, "input_mix_weight_up", "up"), layer, (norm.weight.size, rank))
    return norm, StreamMixer(streams, Linear(down, scale=1 / streams), Linear(up))


def _within(module: Name, huggingface: str, gguf: str) -> Name:
    return Name(f"{module.huggingface}.{huggingface}", f"{module.gguf}_{gguf}", module.role)
