"""Builds Kimi's delta attention, in which each channel of a key decays at its own pace."""

from dataclasses import replace

import numpy as np

from skerry.cache.state import RecurrentState
from skerry.layers.delta import DeltaAttention
from skerry.models import delta, names
from skerry.models import hyperparameters as hp
from skerry.models.builder import Builder
from skerry.models.names import Name
from skerry.models.settings import SIZE, TABLE, Setting, Settings, count, list_of, number, one_or_list_of
from skerry.ops import Convolution, DeltaRule
from skerry.weights import Part, picked_rows

HEADS = Setting("linear_num_heads", None, delta.HEAD_COUNTS)
HEAD_SIZE = Setting("linear_head_dim", "kda.head_dim", delta.HEAD_SIZES)
CACHED_HEADS = Setting(None, hp.CACHED_HEADS.gguf_key, one_or_list_of(count(65536, 0)))  # 0 marks delta attention

# Moonshot's configs keep the layer's settings in a table, which outranks transformers' own keys.
_TABLE = Setting("linear_attn_config", None, TABLE)
_LATENT_LAYERS = Setting("full_attn_layers", None, list_of(SIZE))
_DELTA_LAYERS = Setting("kda_layers", None, list_of(SIZE))
_DECAY_BOUND = Setting("gate_lower_bound", None, number(-1e30))


def _decay_name(module: str, gguf: str) -> Name:
    return Name(f"self_attn.{module}", gguf, "attention", aliases=(f"self_attn.forget_gate.{module}",))


CONVOLUTIONS = tuple(Name(f"self_attn.{part}_conv1d", f"ssm_conv1d_{part}", "attention") for part in "qkv")
FUSED_CONVOLUTION = Name("self_attn.conv1d", "ssm_conv1d", "attention")
STRENGTH = Name("self_attn.b_proj", "ssm_beta", "attention")
DECAY, DECAY_UP = _decay_name("f_a_proj", "ssm_f_a"), _decay_name("f_b_proj", "ssm_f_b")
RATE, DECAY_BIAS = _decay_name("A_log", "ssm_a"), _decay_name("dt_bias", "ssm_dt.bias")
GATE, GATE_UP = Name("self_attn.g_a_proj", "ssm_g_a", "attention"), Name("self_attn.g_b_proj", "ssm_g_b", "attention")
NORM = Name("self_attn.o_norm", "ssm_norm", "norm")


def recurrent_layers(builder: Builder) -> tuple[bool, ...]:
    """For each layer, whether it has delta attention in place of latent attention."""
    settings, layers, table = builder.settings, builder.layers, _table(builder)
    if settings.is_gguf:
        return tuple(heads == 0 for heads in settings.each_layer(CACHED_HEADS, layers) or (1,) * layers)
    if stated := delta.stated_recurrent_layers(builder):
        return stated
    latent, recurrent = table.peek(_LATENT_LAYERS), table.peek(_DELTA_LAYERS)
    if latent is None or recurrent is None:
        return tuple(layer == 0 or layer % 4 > 0 for layer in range(layers))  # as transformers assumes
    numbers = range(1, layers + 1)
    if unclear := [n for n in numbers if (n in latent) == (n in recurrent)]:
        table.damaged(f"layer {unclear[0]} must be in exactly one of full_attn_layers and kda_layers")
    return tuple(n in recurrent for n in numbers)


def delta_attention(builder: Builder, layer: int) -> DeltaAttention:
    settings, tensors, width, table = builder.settings, builder.tensors, builder.width, _table(builder)
    if table.peek(_DECAY_BOUND) is not None:
        table.unsupported("a decay with a gate_lower_bound", "decay by softplus")

    def size(setting: Setting[int], key: str, fallback: int | None = None) -> int:
        value = table.peek(replace(setting, config_key=key)) or settings.get(setting, fallback)
        settings.record(setting, value)
        return value

    heads = size(HEADS, "num_heads", tensors.rows(STRENGTH, layer) or settings.get(hp.QUERY_HEADS))
    builder.llama_cpp_ignores(HEADS, heads, assumes=settings.get(hp.QUERY_HEADS))
    head_size, taps = size(HEAD_SIZE, "head_dim"), size(delta.TAPS, "short_conv_kernel_size")
    channels = heads * head_size
    rate = delta.decay_rate(builder, RATE, layer, (heads, 1))
    bias = tensors.weight(DECAY_BIAS, layer, (channels,), "")
    return DeltaAttention(
        builder.query_key_value(layer, (channels,) * 3),
        tuple(_convolution(builder, layer, index, channels, taps) for index in range(3)),
        (builder.linear(STRENGTH, layer, (heads, width)), builder.linear(DECAY, layer, (head_size, width))),
        DeltaRule(RecurrentState((heads, head_size, head_size)), heads, rate, bias),
        builder.norm(NORM, layer, head_size, group=head_size),
        builder.linear(GATE, layer, (head_size, width)),
        builder.linear(names.ATTENTION_OUTPUT, layer, (width, channels)),
        "sigmoid",
        builder.linear(DECAY_UP, layer, (channels, head_size)),
        builder.linear(GATE_UP, layer, (channels, head_size)),
    )


def _table(builder: Builder) -> Settings:
    return Settings(builder.settings.peek(_TABLE) or {}, builder.settings.origin)


def _convolution(builder: Builder, layer: int, index: int, channels: int, taps: int) -> Convolution:
    """Of queries (0), keys (1) or values (2), in the shape that llama.cpp wants. transformers stacks the three."""
    tensors, name, shape = builder.tensors, CONVOLUTIONS[index], (channels, 1, taps)

    def parts() -> tuple[Part, ...]:
        if not tensors.has(FUSED_CONVOLUTION, layer):
            return tensors.parts(name, layer, shape)
        (fused,) = tensors.parts(FUSED_CONVOLUTION, layer, (3 * channels, taps))
        return (picked_rows(fused, np.arange(3 * channels).reshape(3, channels, 1)[index]),)

    return Convolution.over(channels, tensors.made(name, layer, shape, parts))
