"""llama.cpp's named mixes as lists of rules. They give llama-quantize's types for a run with no importance matrix."""

import difflib
from collections.abc import Container
from dataclasses import dataclass
from types import MappingProxyType

from skerry.errors import SkerryError
from skerry.formats import F32, FORMATS, FloatFormat
from skerry.rules.rule import Match, Rule
from skerry.weights import Role, Weight

# Each scheme, and the format that most of its weights take.
SCHEMES = MappingProxyType(
    {
        scheme: FORMATS[scheme.removesuffix("_S").removesuffix("_M").removesuffix("_L")]
        for scheme in (
            "Q2_K", "Q2_K_S", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "Q4_K_S", "Q4_K_M",
            "Q5_0", "Q5_1", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16", "F32",
        )
    }
)  # fmt: skip
_ALIASES = MappingProxyType({"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"})

_KEY, _OUTPUT, _DOWN = "*.attn_k.weight", "*.attn_output.weight", "*ffn_down*.weight"
_VALUES = ("attn_v.weight", "attn_qkv.weight", "attn_kv_b.weight")
_FLOAT32 = (
    Match(role="norm"),
    Match(role="router"),
    Match(vector=True),
    *(Match(gguf_name=name) for name in ("*.bias", "*.ssm_a", "*.ssm_conv1d*")),
)


@dataclass(frozen=True)
class Proportions:
    """All that a mix needs to know about a model."""

    layers: int
    value_layers: tuple[int, ...]  # those with a weight that `holds_values`
    query_group: int  # query heads for each key-value head
    experts: int
    tied_head: bool


def holds_values(weight: Weight) -> bool:
    return weight.gguf_name.endswith(_VALUES)


def scheme_named(name: str) -> str:
    """The scheme's usual spelling, from any letter case or alias."""
    wanted = name.strip().upper()
    wanted = _ALIASES.get(wanted, wanted)
    if wanted not in SCHEMES:
        nearest = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(wanted, SCHEMES, 1))
        raise SkerryError(f"There is no scheme called {name!r}.{nearest} The schemes are {', '.join(SCHEMES)}.")
    return wanted


def mix_rules(scheme: str, model: Proportions) -> list[Rule]:
    """Rules that give every weight a format."""
    scheme = scheme_named(scheme)
    usual = SCHEMES[scheme]
    rules = [Rule(match, F32) for match in _FLOAT32]
    if not isinstance(usual, FloatFormat):
        if scheme != "Q8_0":
            heads: tuple[Role, ...] = ("embedding", "ngrams") if model.tied_head else ("head",)
            rules += [Rule(Match(role=role), FORMATS["Q6_K"]) for role in heads]
        rules += _eight_expert_rules(scheme) if model.experts == 8 else []
        rules += _value_rules(scheme, model) + _output_rules(scheme) + _down_rules(scheme, model.layers)
    return [*rules, Rule(Match(), usual)]


def _rule(gguf_name: str, format: str, layers: Container[int] | None = None) -> Rule:
    return Rule(Match(gguf_name=gguf_name, layers=layers), FORMATS[format])


def _favoured_layers(layers: int) -> frozenset[int]:
    """The first eighth, the last eighth, and every third layer between."""
    start, stop = layers // 8, 7 * layers // 8
    return frozenset((*range(start), *range(start + 2, stop, 3), *range(stop, layers)))


def _eight_expert_rules(scheme: str) -> list[Rule]:
    """In a model shaped like Mixtral, attention is so small a share that more bits for it cost little."""
    raised = scheme in ("Q2_K", "Q3_K_S", "Q3_K_M", "IQ4_XS", "IQ4_NL", "Q4_K_S", "Q4_K_M")
    values = [_rule(f"*.{name}", "Q8_0") for name in _VALUES]
    return [_rule(_KEY, "Q8_0"), *values, _rule(_OUTPUT, "Q5_K" if raised else SCHEMES[scheme].name)]


def _value_rules(scheme: str, model: Proportions) -> list[Rule]:
    """llama-quantize counts the layers that have values, not all layers."""
    widely_shared, every = model.query_group >= 4, model.value_layers
    favoured = [every[index] for index in _favoured_layers(len(every))]
    choices: dict[str, list[tuple[str, Container[int]]]] = {
        "Q2_K": [("Q4_K" if widely_shared else "Q3_K", every)],
        "Q2_K_S": [("Q4_K", every)] if widely_shared else [],
        "Q3_K_M": [("Q5_K", every[:2]), ("Q4_K", every)],
        "Q3_K_L": [("Q5_K", every)],
        "IQ4_XS": [("Q5_K", every)] if widely_shared else [],
        "IQ4_NL": [("Q5_K", every)] if widely_shared else [],
        "Q4_K_S": [("Q5_K", every[:4])],
        "Q4_K_M": [("Q6_K", favoured)],
        "Q5_K_M": [("Q6_K", favoured)],
    }
    chosen = [*choices.get(scheme, []), (SCHEMES[scheme].name, every)]
    if model.layers == 80 and model.query_group > 1:  # Llama 70B's shape, where Q5_K replaces these two
        chosen = [("Q5_K" if format in ("Q3_K", "Q4_K") else format, layers) for format, layers in chosen]
    return [_rule(f"*.{name}", format, layers) for format, layers in chosen for name in _VALUES]


def _output_rules(scheme: str) -> list[Rule]:
    raised = {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}
    return [_rule(_OUTPUT, raised[scheme])] if scheme in raised else []


def _down_rules(scheme: str, layers: int) -> list[Rule]:
    first_eighth = range(layers // 8)
    return {
        "Q2_K": [_rule(_DOWN, "Q3_K")],
        "Q2_K_S": [_rule(_DOWN, "Q4_K", first_eighth)],
        "Q3_K_M": [_rule(_DOWN, "Q5_K", range(layers // 16)), _rule(_DOWN, "Q4_K")],
        "Q3_K_L": [_rule(_DOWN, "Q5_K")],
        "IQ4_XS": [_rule(_DOWN, "Q5_K", first_eighth)],
        "IQ4_NL": [_rule(_DOWN, "Q5_K", first_eighth)],
        "Q4_K_S": [_rule(_DOWN, "Q5_K", first_eighth)],
        "Q4_K_M": [_rule(_DOWN, "Q6_K", _favoured_layers(layers))],
        "Q5_K_M": [_rule(_DOWN, "Q6_K", _favoured_layers(layers))],
    }.get(scheme, [])
