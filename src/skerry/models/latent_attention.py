"""Builds latent attention, as DeepSeek and the models that follow it store it."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from skerry.cache.layout import KeysAndValues
from skerry.layers.latent_attention import LatentAttention
from skerry.models import hyperparameters as hp
from skerry.models import names, rope
from skerry.models.builder import Builder
from skerry.models.builder.attention import interleaved_pairs
from skerry.models.names import Name
from skerry.models.settings import COUNT, POSITIVE, SIZE, Setting, Settings, number
from skerry.ops import Heads, Norm, Rotation
from skerry.ops.attention import LatentHeads
from skerry.weights import Part, picked_rows, transposed

QUERY_RANK = Setting("q_lora_rank", "attention.q_lora_rank", COUNT)
LATENT_SIZE = Setting("kv_lora_rank", "attention.kv_lora_rank", SIZE)
OWN_SIZE = Setting("qk_nope_head_dim", None, SIZE)
SHARED_SIZE = Setting("qk_rope_head_dim", "rope.dimension_count", SIZE)
KEY_SIZE = Setting(None, "attention.key_length_mla", SIZE)
VALUE_SIZE = Setting("v_head_dim", "attention.value_length_mla", SIZE)
SCORE_GROWTH = Setting(None, "rope.scaling.yarn_log_multiplier", number(-1e3, 1e3))
TEMPERATURE = Setting(None, "attention.temperature_scale", POSITIVE)

QUERY_COMPRESSION = Name("self_attn.q_a_proj", "attn_q_a", "attention")
QUERY_NORM = Name("self_attn.q_a_layernorm", "attn_q_a_norm", "norm")
QUERY_EXPANSION = Name("self_attn.q_b_proj", "attn_q_b", "attention")
COMPRESSION = Name("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa", "attention")
LATENT_NORM = Name("self_attn.kv_a_layernorm", "attn_kv_a_norm", "norm")
EXPANSION = Name("self_attn.kv_b_proj", "attn_kv_b", "attention")  # both of the next two; older GGUFs keep it whole
KEY_EXPANSION = Name("self_attn.k_b_proj", "attn_k_b", "attention")
VALUE_EXPANSION = Name("self_attn.v_b_proj", "attn_v_b", "attention")

_NORM_EPSILON = 1e-6  # the authors' code does not pass rms_norm_eps to these two norms
_HARMLESS_EPSILON = 1e-5  # llama.cpp does pass it, which up to here matters less than rounding


def latent_attention(builder: Builder, layer: int, rotates: bool = True, interleaved: bool = True) -> LatentAttention:
    settings, width = builder.settings, builder.width
    if (epsilon := round(settings.get(hp.NORM_EPSILON), 9)) > _HARMLESS_EPSILON:
        builder.llama_cpp_ignores(hp.NORM_EPSILON, epsilon)
    if settings.peek(TEMPERATURE):
        settings.unsupported("an attention temperature that follows the position", "a constant scale")
    count, rank, shared = settings.get(hp.QUERY_HEADS), settings.get(LATENT_SIZE), settings.get(SHARED_SIZE)
    own, value_size = _head_sizes(settings, rank, shared)
    rotation, gain = _rotation(builder, shared, interleaved) if rotates else (Rotation((), interleaved), 1.0)
    biased, query_rows = settings.peek(hp.ATTENTION_BIAS), count * (own + shared)

    def norm(name: Name, size: int) -> Norm:
        return Norm(builder.tensors.weight(name, layer, (size,)), _NORM_EPSILON)

    def expansion(rows: slice) -> Part:
        (both,) = builder.tensors.parts(EXPANSION, layer, (count * (own + value_size), rank))
        return picked_rows(both, np.arange(both.shape[0]).reshape(count, -1)[:, rows])

    if query_rank := settings.get(QUERY_RANK, 0):
        query = builder.linear(QUERY_COMPRESSION, layer, (query_rank, width), biased)
        query_heads = builder.linear(QUERY_EXPANSION, layer, (query_rows, query_rank))
        query_expansion = norm(QUERY_NORM, query_rank), query_heads
    else:
        query = query_heads = builder.linear(names.QUERY, layer, (query_rows, width))
        query_expansion = None
    compression = builder.linear(COMPRESSION, layer, (rank + shared, width), biased)
    if not interleaved:
        builder.gguf_forms[query_heads.weight] = partial(interleaved_pairs, own, shared)
        for weight in filter(None, (compression.weight, compression.bias)):
            builder.gguf_forms[weight] = partial(interleaved_pairs, rank, shared)
    cache, score_scale = KeysAndValues(layer, 1, rank + shared, latent=rank), gain**2 * (own + shared) ** -0.5
    heads = LatentHeads(
        Heads(count, cache, rotation, score_scale, window=builder.window(layer)),
        norm(LATENT_NORM, rank),
        builder.tensors.made(KEY_EXPANSION, layer, (count, rank, own), lambda: [transposed(expansion(slice(own)))]),
        builder.tensors.made(VALUE_EXPANSION, layer, (count, value_size, rank), lambda: [expansion(slice(own, None))]),
    )
    output = builder.linear(names.ATTENTION_OUTPUT, layer, (width, count * value_size), biased)
    return LatentAttention(query, query_expansion, compression, heads, output)


def _head_sizes(settings: Settings, rank: int, shared: int) -> tuple[int, int]:
    """A key's own channels, and a value's. GGUF's usual keys describe the cache, but the heads in older files."""
    if settings.is_gguf:
        key, value = (KEY_SIZE, VALUE_SIZE) if settings.peek(KEY_SIZE) else (hp.HEAD_SIZE, hp.VALUE_SIZE)
        own, value_size = settings.get(key) - shared, settings.get(value)
        if own < 1:
            settings.damaged(f"{settings.key(key)} must be larger than {settings.key(SHARED_SIZE)} ({shared})")
    else:
        own, value_size = settings.get(OWN_SIZE), settings.get(VALUE_SIZE)
    cached = {hp.CACHED_HEADS: 1, hp.HEAD_SIZE: rank + shared, hp.VALUE_SIZE: rank}
    for setting, size in (cached | {KEY_SIZE: own + shared, VALUE_SIZE: value_size}).items():
        settings.record(setting, size)
    return own, value_size


def _rotation(builder: Builder, channels: int, interleaved: bool) -> tuple[Rotation, float]:
    """With the factor by which YaRN lengthens whole queries and keys, on top of their rotated channels.

    Given SCORE_GROWTH, llama.cpp takes MAGNITUDE alone as the rotation's, and MAGNITUDE * (1 + SCORE_GROWTH * log of
    YaRN's factor) as that gain. Two numbers for two, so every case can be written.
    """
    settings, rotation = builder.settings, builder.rotation(channels, interleaved)
    assert builder.rope
    factor = builder.rope.yarn_factor
    if factor <= 1:
        return rotation, 1.0
    if growth := settings.peek(SCORE_GROWTH):
        rotation = replace(rotation, magnitude=settings.peek(rope.MAGNITUDE) or 1.0)
        gain = rotation.magnitude * (1 + growth * math.log(factor))
    else:
        gain = rope.yarn_growth(factor, builder.rope.yarn_shared_rate or 0)
    settings.record(rope.MAGNITUDE, rotation.magnitude)
    settings.record(SCORE_GROWTH, (gain / rotation.magnitude - 1) / math.log(factor) or 1e-12)  # 0 means unset
    return rotation, gain
