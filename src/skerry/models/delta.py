"""Builds delta attention, and says which layers of a hybrid model have it."""

from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from skerry.cache.state import RecurrentState
from skerry.layers.delta import DeltaAttention
from skerry.models.builder import Builder
from skerry.models.names import Name
from skerry.models.settings import FLAG, SIZE, TEXT, Setting, count, one_or_list_of
from skerry.ops import Convolution, DeltaRule, Linear
from skerry.ops.limits import MOST_DELTA_HEADS, MOST_TAPS
from skerry.weights import Part, Weight, computed, picked_rows

# A head's state grows with the product of its sizes, and its weights only with their sum.
HEAD_COUNTS, HEAD_SIZES, TAP_COUNTS = count(MOST_DELTA_HEADS), count(512), count(MOST_TAPS)

TAPS = Setting("linear_conv_kernel_dim", "ssm.conv_kernel", TAP_COUNTS)
KEY_HEADS = Setting("linear_num_key_heads", "ssm.group_count", HEAD_COUNTS)
VALUE_HEADS = Setting("linear_num_value_heads", "ssm.time_step_rank", HEAD_COUNTS)
KEY_SIZE = Setting("linear_key_head_dim", "ssm.state_size", HEAD_SIZES)
VALUE_SIZE = Setting("linear_value_head_dim", None, HEAD_SIZES)
VALUE_WIDTH = Setting(None, "ssm.inner_size", SIZE)
ATTENTION_INTERVAL = Setting("full_attention_interval", "full_attention_interval", SIZE)
OUTPUT_GATE = Setting("output_gate_type", "ssm.output_gate", TEXT)
RECURRENT_LAYERS = Setting(None, "attention.recurrent_layers", one_or_list_of(FLAG))

INPUTS = Name("linear_attn.in_proj_qkv", "attn_qkv", "attention")
GATE = Name("linear_attn.in_proj_z", "attn_gate", "attention")
INPUTS_AND_GATE = Name("linear_attn.in_proj_qkvz", "ssm_in", "attention")  # only older GGUF files keep it whole
STRENGTH = Name("linear_attn.in_proj_b", "ssm_beta", "attention")
DECAY = Name("linear_attn.in_proj_a", "ssm_alpha", "attention")
STRENGTH_AND_DECAY = Name("linear_attn.in_proj_ba", "ssm_ba", "attention")
CONVOLUTION = Name("linear_attn.conv1d", "ssm_conv1d", "attention")
RATE = Name("linear_attn.A_log", "ssm_a", "attention")
DECAY_BIAS = Name("linear_attn.dt_bias", "ssm_dt.bias", "attention")
NORM = Name("linear_attn.norm", "ssm_norm", "norm")
OUTPUT = Name("linear_attn.out_proj", "ssm_out", "attention")


def recurrent_layers(builder: Builder, others: tuple[str, ...] = ("full_attention",)) -> tuple[bool, ...]:
    """For each layer, whether it has delta attention in place of one of the `others` layer types."""
    settings, layers = builder.settings, builder.layers
    interval = settings.get(ATTENTION_INTERVAL, 4)
    regular = tuple((layer + 1) % interval > 0 for layer in range(layers))
    pattern = stated_recurrent_layers(builder, others) or settings.each_layer(RECURRENT_LAYERS, layers) or regular
    settings.record(RECURRENT_LAYERS, pattern)
    return pattern


def stated_recurrent_layers(builder: Builder, others: tuple[str, ...] = ("full_attention",)) -> tuple[bool, ...]:
    """By layer_types alone, and empty without it."""
    return tuple(kind == "linear_attention" for kind in builder.layer_types((*others, "linear_attention")))


def convolution(builder: Builder, name: Name, layer: int, channels: int, taps: int, dilation: int = 1) -> Convolution:
    return Convolution.over(channels, builder.tensors.weight(name, layer, (channels, taps)), dilation)


def decay_rate(builder: Builder, name: Name, layer: int, shape: tuple[int, ...]) -> Weight:
    """Hugging Face files store the logarithm of its magnitude."""
    return builder.tensors.derived(name, layer, shape, shape, lambda a: computed(a, shape, lambda x: -np.exp(x)), "")


def delta_attention(
    builder: Builder, layer: int, *, fused: bool = False, gate_function: Literal["sigmoid", "silu"] = "silu"
) -> DeltaAttention:
    """Qwen's layer. `fused` is Qwen3-Next's form, with two input projections whose rows go key head by key head.

    Later models have four, and their GGUF files put the value heads in tiled order.
    """
    settings, width = builder.settings, builder.width
    rule = _rule(builder, layer, tiled=settings.is_gguf and not fused)
    (heads, _, value_size), channels = rule.state.shape, sum(rule.widths)
    controls: tuple[Linear, ...]
    if fused:
        inputs, gate = _unfused(builder, layer, rule)
        controls = (builder.linear(STRENGTH_AND_DECAY, layer, (2 * heads, width)),)
    else:
        inputs = builder.linear(INPUTS, layer, (channels, width))
        gate = builder.linear(GATE, layer, (heads * value_size, width))
        controls = tuple(builder.linear(name, layer, (heads, width)) for name in (STRENGTH, DECAY))
    attention = DeltaAttention(
        (inputs,),
        (convolution(builder, CONVOLUTION, layer, channels, settings.get(TAPS)),),
        controls,
        rule,
        builder.norm(NORM, layer, value_size, group=value_size, zero_centred=False),
        gate,
        builder.linear(OUTPUT, layer, (width, heads * value_size)),
        gate_function,
    )
    if not fused and not settings.is_gguf and heads > rule.key_heads:
        _tile_in_gguf(builder, attention)
    return attention


def _rule(builder: Builder, layer: int, tiled: bool) -> DeltaRule:
    settings = builder.settings
    key_heads, heads = settings.get(KEY_HEADS), settings.get(VALUE_HEADS)
    builder.check_multiple(VALUE_HEADS, KEY_HEADS)
    builder.check_multiple(VALUE_WIDTH, VALUE_HEADS)
    value_size = settings.get(VALUE_WIDTH) // heads if settings.is_gguf else settings.get(VALUE_SIZE)
    if not HEAD_SIZES.accepts(value_size):
        settings.damaged(f"{settings.key(VALUE_WIDTH)} gives heads of {value_size}, not {HEAD_SIZES.description}")
    settings.record(VALUE_WIDTH, heads * value_size)
    state = RecurrentState((heads, settings.get(KEY_SIZE), value_size))
    rate, bias = decay_rate(builder, RATE, layer, (heads,)), builder.tensors.weight(DECAY_BIAS, layer, (heads,), "")
    return DeltaRule(state, key_heads, rate, bias, tiled)


def _unfused(builder: Builder, layer: int, rule: DeltaRule) -> tuple[Linear, Linear]:
    """The inputs and the gate, from rows that hold each key head's query, key, values and gates together."""
    widths = [*rule.widths, rule.widths[-1]]

    def linear(name: Name, sections: slice) -> Linear:
        def parts() -> list[Part]:
            (fused,) = builder.tensors.parts(INPUTS_AND_GATE, layer, (sum(widths), builder.width))
            by_head = np.arange(sum(widths)).reshape(rule.key_heads, -1)
            rows = np.split(by_head, np.cumsum(widths[:-1]) // rule.key_heads, axis=1)
            return [picked_rows(fused, np.concatenate([section.ravel() for section in rows[sections]]))]

        return Linear(builder.tensors.made(name, layer, (sum(widths[sections]), builder.width), parts))

    return linear(INPUTS, slice(3)), linear(GATE, slice(3, 4))


def _tile_in_gguf(builder: Builder, attention: DeltaAttention) -> None:
    """The output's columns cannot move while they are packed, so value heads change order only as a GGUF is written."""
    rule = attention.rule

    def order(length: int, fixed: int = 0) -> np.ndarray:
        grouped = np.arange(fixed, length).reshape(rule.key_heads, rule.state.shape[0] // rule.key_heads, -1)
        return np.concatenate([np.arange(fixed), grouped.swapaxes(0, 1).ravel()])

    def rows(weight: Weight, fixed: int = 0) -> Weight:
        return replace(weight, parts=(picked_rows(weight.parts[0], order(weight.shape[0], fixed)),))

    def value_rows(weight: Weight) -> Weight:
        return rows(weight, sum(rule.widths[:2]))

    builder.gguf_forms |= dict.fromkeys((attention.inputs[0].weight, attention.convolutions[0].weight), value_rows)
    builder.gguf_forms |= dict.fromkeys((linear.weight for linear in (attention.gate, *attention.controls)), rows)
    for weight in (rule.rate, rule.decay_bias, attention.output.weight):
        builder.gguf_columns[weight] = partial(order, weight.shape[-1])
