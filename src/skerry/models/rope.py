"""Rotary position encodings as config.json and GGUF describe them.

Frequencies are worked out in float32 and in transformers' order, because a rounding error grows with the position.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

import numpy as np

from skerry.models.hyperparameters import CONTEXT
from skerry.models.settings import (
    COUNT,
    FLAG,
    MULTIPLIER,
    SIZE,
    TABLE,
    TEXT,
    Setting,
    Settings,
    list_of,
    number,
)
from skerry.models.tensors import Tensors
from skerry.ops.limits import MOST_HEAD_CHANNELS
from skerry.weights.parts import all_floats

OLD_TABLE = Setting("rope_scaling", None, TABLE)
NEW_TABLE = Setting("rope_parameters", None, TABLE)

# In config.json these lie in one of those two tables. BASE, FRACTION and ORIGINAL_CONTEXT may also lie beside it.
TYPE = Setting("rope_type", "rope.scaling.type", TEXT)
OLD_TYPE = Setting("type", None, TEXT)
BASE = Setting("rope_theta", "rope.freq_base", number(1.001))
FRACTION = Setting("partial_rotary_factor", None, number(1e-4, 1))
CHANNELS = Setting("rotary_dim", "rope.dimension_count", SIZE)
# Which pairs follow time, height and width in an image. In text all three are the position.
SECTIONS = Setting("mrope_section", "rope.dimension_sections", list_of(COUNT))
FACTOR = Setting("factor", "rope.scaling.factor", number(1e-3, 1e9))
OLD_FACTOR = Setting(None, "rope.scale_linear", FACTOR.kind)
ORIGINAL_CONTEXT = Setting("original_max_position_embeddings", "rope.scaling.original_context_length", SIZE)
MAGNITUDE = Setting(None, "rope.scaling.attn_factor", MULTIPLIER)  # on top of YaRN's own

SLOW_TURNS = Setting("low_freq_factor", None, MULTIPLIER)
FAST_TURNS = Setting("high_freq_factor", None, MULTIPLIER)

YARN_FAST_TURNS = Setting("beta_fast", "rope.scaling.yarn_beta_fast", number(0))
YARN_SLOW_TURNS = Setting("beta_slow", "rope.scaling.yarn_beta_slow", number(0))
YARN_TRUNCATES = Setting("truncate", "rope.scaling.yarn_truncate", FLAG)  # not a key that llama.cpp reads
YARN_MAGNITUDE = Setting("attention_factor", "rope.scaling.yarn_attn_factor", MULTIPLIER)
YARN_GROWTH = Setting("mscale", None, number(0, 1e3))
YARN_SHARED_GROWTH = Setting("mscale_all_dim", None, number(0, 1e3))
YARN_MIX = Setting(None, "rope.scaling.yarn_ext_factor", number(-1))

DIVISORS_TENSOR = "rope_freqs.weight"
LLAMA_CPP_YARN: Mapping[Setting[Any], Any] = MappingProxyType(
    {YARN_FAST_TURNS: 32, YARN_SLOW_TURNS: 1, YARN_TRUNCATES: True}
)


@dataclass(frozen=True)
class Rope:
    frequencies: np.ndarray  # float32 radians per position
    magnitude: float = 1.0
    # How to say the same in GGUF: settings, and a tensor that divides the frequencies where they do not suffice.
    gguf_settings: Mapping[Setting[Any], Any] = field(default_factory=dict)
    gguf_divisors: np.ndarray | None = None
    reach: int = 0  # the context that YaRN stretches the original one to
    # YaRN's factor, mscale and mscale_all_dim, by which DeepSeek also scales its scores.
    yarn_factor: float = 1.0
    yarn_rate: float | None = None
    yarn_shared_rate: float | None = None


def yarn_growth(factor: float, rate: float = 1.0) -> float:
    return 1 + 0.1 * rate * math.log(max(factor, 1))


def rotated_channels(settings: Settings, head_size: int, may_be_partial: bool) -> int:
    if settings.is_gguf:
        channels = settings.peek(CHANNELS) or head_size
    else:
        scaling = _scaling(settings)
        fraction = scaling.peek(FRACTION) or settings.peek(FRACTION)
        if not may_be_partial:
            # transformers ignores the fraction with the default type, and cannot run the other types with one.
            if fraction not in (None, 1) and _type(scaling) != "default":
                settings.unsupported(f"partial_rotary_factor with the RoPE type {_type(scaling)}", "whole heads")
            return head_size
        channels = int(head_size * fraction) if fraction else settings.peek(CHANNELS) or head_size
    if channels > head_size or (channels < head_size and not may_be_partial):
        settings.unsupported(f"rotating {channels} of a head's {head_size} channels", "rotating whole heads")
    return channels


def read_rope(settings: Settings, tensors: Tensors, channels: int, may_divide: bool) -> Rope:
    """`may_divide` says whether llama.cpp would read the tensor of divisors."""
    if channels % 2 or not 0 < channels <= MOST_HEAD_CHANNELS:
        settings.unsupported(f"a rotated head size of {channels}", f"even sizes from 2 to {MOST_HEAD_CHANNELS}")
    if settings.is_gguf:
        rope, sections = _from_gguf(settings, tensors, channels, may_divide), settings.peek(SECTIONS)
    else:
        rope, sections = _from_config(settings, channels, may_divide), _scaling(settings).peek(SECTIONS)
    in_images: dict[Setting[Any], Any] = {SECTIONS: (*sections, 0, 0, 0)[:4]} if sections else {}
    return replace(rope, gguf_settings={**rope.gguf_settings, **in_images, CHANNELS: channels})


def _scaling(settings: Settings) -> Settings:
    table = settings.peek(OLD_TABLE) or settings.peek(NEW_TABLE) or {}
    if any(isinstance(value, Mapping) for value in table.values()):
        settings.unsupported("a RoPE for each type of layer", "one RoPE for all layers")
    return Settings(table, settings.origin)


def _type(scaling: Settings) -> str:
    kind = scaling.peek(TYPE) or scaling.peek(OLD_TYPE) or "default"
    return "default" if kind == "mrope" else kind


def _from_config(settings: Settings, channels: int, may_divide: bool) -> Rope:
    scaling = _scaling(settings)
    base = scaling.peek(BASE) or settings.peek(BASE) or 10000.0
    kind = _type(scaling)
    original = settings.peek(ORIGINAL_CONTEXT) or scaling.peek(ORIGINAL_CONTEXT) or settings.get(CONTEXT)
    if kind == "default":
        return _linear(base, channels, 1.0)
    if kind == "linear":
        return _linear(base, channels, scaling.get(FACTOR))
    if kind == "llama3":
        return _llama3(scaling, base, channels, original)
    if kind == "yarn":
        factor = scaling.get(FACTOR, settings.get(CONTEXT) / original)
        return _yarn(scaling, base, channels, original, factor, may_divide)
    settings.unsupported(f"the RoPE type {kind}", "default, linear, llama3, yarn")


def gguf_rope_type(settings: Settings) -> str:
    if (kind := settings.peek(TYPE) or "linear") not in ("none", "linear", "yarn"):
        settings.unsupported(f"the RoPE type {kind}", "none, linear, yarn")
    return kind


def _from_gguf(settings: Settings, tensors: Tensors, channels: int, may_divide: bool) -> Rope:
    base = settings.peek(BASE) or 10000.0
    kind = gguf_rope_type(settings)
    factor = settings.peek(FACTOR) or settings.peek(OLD_FACTOR) or 1.0
    if kind in ("none", "linear"):
        rope = _linear(base, channels, factor if kind == "linear" else 1.0)
    else:
        if settings.peek(YARN_MIX) not in (None, -1, 1):
            settings.unsupported(f"{settings.key(YARN_MIX)} = {settings.peek(YARN_MIX)}", "1")
        original = settings.peek(ORIGINAL_CONTEXT) or settings.get(CONTEXT)
        rope = _yarn(settings, base, channels, original, factor, may_divide)
    if gain := settings.peek(MAGNITUDE):
        stored_gain = gain * rope.gguf_settings.get(MAGNITUDE, 1.0)
        rope = replace(
            rope, magnitude=rope.magnitude * gain, gguf_settings={**rope.gguf_settings, MAGNITUDE: stored_gain}
        )
    if tensors.shape(DIVISORS_TENSOR) is None:
        return rope
    divisors = all_floats(tensors.take(DIVISORS_TENSOR, (channels // 2,)))
    if not all(map(MULTIPLIER.accepts, divisors.tolist())):
        settings.damaged(f"each value in {DIVISORS_TENSOR} must be {MULTIPLIER.description}")
    both = divisors if rope.gguf_divisors is None else divisors * rope.gguf_divisors
    return replace(rope, frequencies=rope.frequencies / divisors, gguf_divisors=both)


def _periods(base: float, channels: int) -> np.ndarray:
    """Positions per radian for each pair of channels, before any scaling."""
    exponents = np.arange(0, channels, 2, dtype=np.float32) / channels
    periods: np.ndarray = np.power(np.float32(base), exponents, dtype=np.float64).astype(np.float32)
    return periods


def _linear(base: float, channels: int, factor: float) -> Rope:
    scaling: dict[Setting[Any], Any] = {} if factor == 1 else {TYPE: "linear", FACTOR: factor}
    return Rope(1 / _periods(base, channels) / factor, gguf_settings={BASE: base, **scaling})


def _llama3(scaling: Settings, base: float, channels: int, original: int) -> Rope:
    """Pairs that turn few times in the original context slow down by `factor`, and those that turn often do not."""
    factor, slow, fast = scaling.get(FACTOR), scaling.get(SLOW_TURNS), scaling.get(FAST_TURNS)
    if fast < slow:
        scaling.damaged(f"high_freq_factor ({fast:g}) is below low_freq_factor ({slow:g})")
    plain = 1 / _periods(base, channels)
    turns = 1 / (1 / plain * (2 * math.pi)) * original
    kept = np.clip((turns - slow) / max(fast - slow, 1e-9), 0, 1)
    frequencies = (1 - kept) * plain / factor + kept * plain
    return Rope(frequencies, gguf_settings={BASE: base}, gguf_divisors=plain / frequencies)


def _yarn(scaling: Settings, base: float, channels: int, original: int, factor: float, may_divide: bool) -> Rope:
    """As `_llama3`, but the blend is linear in the pair's index, and the rotation also lengthens its vectors."""

    def pair_that_turns(times: float) -> float:
        return channels * (math.log(original) - math.log(times * 2 * math.pi)) / (2 * math.log(base))

    fast, slow = scaling.peek(YARN_FAST_TURNS) or 32.0, scaling.peek(YARN_SLOW_TURNS) or 1.0
    truncates = scaling.peek(YARN_TRUNCATES) is not False
    first, last = pair_that_turns(fast), pair_that_turns(slow)
    if truncates:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, channels - 1)
    kept = 1 - np.clip((np.arange(channels // 2, dtype=np.float32) - first) / (last - first or 0.001), 0, 1)
    periods = _periods(base, channels)
    frequencies = 1 / (factor * periods) * (1 - kept) + 1 / periods * kept

    rate, shared_rate = scaling.peek(YARN_GROWTH), scaling.peek(YARN_SHARED_GROWTH)
    growth = yarn_growth(factor)
    usual = yarn_growth(factor, rate) / yarn_growth(factor, shared_rate) if rate and shared_rate else growth
    magnitude = scaling.peek(YARN_MAGNITUDE) or usual
    rope = Rope(
        frequencies,
        magnitude,
        reach=int(original * factor),
        yarn_factor=factor,
        yarn_rate=rate,
        yarn_shared_rate=shared_rate,
    )
    blend: dict[Setting[Any], Any] = {YARN_FAST_TURNS: fast, YARN_SLOW_TURNS: slow, YARN_TRUNCATES: truncates}
    if may_divide and (blend != LLAMA_CPP_YARN or factor < 1):
        return replace(rope, gguf_settings={BASE: base, MAGNITUDE: magnitude}, gguf_divisors=1 / periods / frequencies)
    stored: dict[Setting[Any], Any] = {BASE: base, TYPE: "yarn", FACTOR: factor, ORIGINAL_CONTEXT: original}
    return replace(rope, gguf_settings={**stored, MAGNITUDE: magnitude / growth, **blend})
