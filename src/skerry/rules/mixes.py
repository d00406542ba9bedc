"""llama.cpp's named mixes as lists of rules.

They give llama-quantize's types for a run with no importance matrix, or with one where it cannot do without.
"""

from collections.abc import Collection, Container
from dataclasses import dataclass
from fnmatch import fnmatchcase
from types import MappingProxyType

from skerry.errors import SkerryError, did_you_mean
from skerry.formats import F32, FORMATS, FloatFormat
from skerry.rules.rule import Match, Rule
from skerry.weights import Role, Weight

_GRID_MIXES = MappingProxyType(
    {
        "IQ2_XXS": "IQ2_XXS", "IQ2_XS": "IQ2_XS", "IQ2_S": "IQ2_XS", "IQ2_M": "IQ2_S",
        "IQ3_XXS": "IQ3_XXS", "IQ3_XS": "IQ3_S", "IQ3_S": "IQ3_S", "IQ3_M": "IQ3_S",
    }
)  # fmt: skip
# Each scheme, and the format that most of its weights take.
SCHEMES = MappingProxyType(
    {
        scheme: FORMATS[_GRID_MIXES.get(scheme) or scheme.removesuffix("_S").removesuffix("_M").removesuffix("_L")]
        for scheme in (
            *_GRID_MIXES,
            "Q2_K", "Q2_K_S", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "Q4_K_S", "Q4_K_M",
            "Q5_0", "Q5_1", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16", "F32",
        )
    }
)  # fmt: skip
_ALIASES = MappingProxyType({"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"})
# What each two-bit mix gives the weights that it favours.
_ABOVE_TWO_BITS = MappingProxyType({"IQ2_XXS": "Q2_K", "IQ2_XS": "Q2_K", "IQ2_S": "IQ3_S", "IQ2_M": "IQ3_S"})

_QUERY, _KEY, _OUTPUT = "*.attn_q.weight", "*.attn_k.weight", "*.attn_output.weight"
_GATE, _UP, _DOWN = "*ffn_gate*.weight", "*ffn_up*.weight", "*ffn_down*.weight"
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
    narrow_roles: frozenset[Role]  # those with rows that 256 does not divide
    downs: tuple[str, ...]  # the GGUF names of the weights that `projects_down`, by layer and then by name


def holds_values(weight: Weight) -> bool:
    return weight.gguf_name.endswith(_VALUES)


def projects_down(weight: Weight) -> bool:
    return fnmatchcase(weight.gguf_name, _DOWN)


def scheme_named(name: str, others: Collection[str] = ()) -> str:
    """The mix's usual spelling, from any letter case or alias. A refusal also offers the `others`."""
    wanted = name.strip().upper().replace("-", "_")
    wanted = _ALIASES.get(wanted, wanted)
    if wanted not in SCHEMES:
        known = (*SCHEMES, *others)
        raise SkerryError(
            f"There is no scheme called {name!r}.{did_you_mean(name, known)} The schemes are {', '.join(known)}."
        )
    return wanted


def mix_rules(scheme: str, model: Proportions) -> list[Rule]:
    """Rules that give every weight a format."""
    scheme = scheme_named(scheme)
    usual = SCHEMES[scheme]
    rules = [Rule(match, F32) for match in _FLOAT32]
    if scheme in _ABOVE_TWO_BITS:
        rules += _vocabulary_rules(scheme, model) + _two_bit_rules(scheme, model)
    elif not isinstance(usual, FloatFormat):
        rules += _vocabulary_rules(scheme, model) + (_eight_expert_rules(scheme) if model.experts == 8 else [])
        rules += _value_rules(scheme, model) + _attention_rules(scheme) + _feedforward_rules(scheme, model)
    return [*rules, Rule(Match(), usual)]


def _rule(gguf_name: str, format: str, layers: Container[int] | None = None) -> Rule:
    return Rule(Match(gguf_name=gguf_name, layers=layers), FORMATS[format])


def _favoured_layers(layers: int) -> frozenset[int]:
    """The first eighth, the last eighth, and every third layer between."""
    start, stop = layers // 8, 7 * layers // 8
    return frozenset((*range(start), *range(start + 2, stop, 3), *range(stop, layers)))


def _vocabulary_rules(scheme: str, model: Proportions) -> list[Rule]:
    tables: tuple[Role, ...] = ("embedding", "ngrams")
    table_format = "IQ3_S" if scheme == "IQ3_XXS" else _ABOVE_TWO_BITS.get(scheme)
    heads: tuple[Role, ...] = tables if model.tied_head else ("head",)
    rules = []
    if scheme != "Q8_0":
        for role in heads:
            lower = table_format and role not in model.narrow_roles
            rules.append(Rule(Match(role=role), FORMATS["Q5_K" if lower else "Q6_K"]))
    if table_format and not model.tied_head:
        rules += [Rule(Match(role=role), FORMATS[table_format]) for role in tables]
    return rules


def _two_bit_rules(scheme: str, model: Proportions) -> list[Rule]:
    """llama-quantize counts down projections here, not layers, so those of shared experts use up the allowance."""
    above = _ABOVE_TWO_BITS[scheme]
    values = "Q4_K" if model.query_group >= 4 or model.experts >= 4 else above
    rules = [_rule(f"*.{name}", values) for name in _VALUES]
    rules += [_rule(name, above) for name in model.downs[: model.layers // 8]]
    if model.experts == 8:
        return [*rules, _rule(_KEY, "Q4_K"), _rule(_OUTPUT, "Q5_K")]
    return [*rules, _rule(_OUTPUT, above)] if above == "IQ3_S" else rules


def _eight_expert_rules(scheme: str) -> list[Rule]:
    """In a model shaped like Mixtral, attention is so small a share that more bits for it cost little."""
    raised = scheme in ("Q2_K", "Q3_K_S", "Q3_K_M", "IQ4_XS", "IQ4_NL", "Q4_K_S", "Q4_K_M", *_GRID_MIXES)
    values = [_rule(f"*.{name}", "Q8_0") for name in _VALUES]
    return [_rule(_KEY, "Q8_0"), *values, _rule(_OUTPUT, "Q5_K" if raised else SCHEMES[scheme].name)]


def _value_rules(scheme: str, model: Proportions) -> list[Rule]:
    """llama-quantize counts the layers that have values, not all layers."""
    widely_shared, every = model.query_group >= 4, model.value_layers
    favoured = [every[index] for index in _favoured_layers(len(every))]
    choices: dict[str, list[tuple[str, Container[int]]]] = {
        **{name: [("Q4_K", every)] if widely_shared else [] for name in ("IQ3_XXS", "IQ3_XS", "IQ3_S")},
        "IQ3_M": [("Q4_K", every)],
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


def _attention_rules(scheme: str) -> list[Rule]:
    lowered = {"IQ3_XXS": "IQ2_S", "IQ3_XS": "IQ3_XXS"}
    raised = {"IQ3_XXS": "IQ3_S", "IQ3_M": "Q4_K", "Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}
    changes = ((_QUERY, lowered), (_KEY, lowered), (_OUTPUT, raised))
    return [_rule(name, formats[scheme]) for name, formats in changes if scheme in formats]


def _feedforward_rules(scheme: str, model: Proportions) -> list[Rule]:
    layers = model.layers
    first_eighth = range(layers // 8)
    return {
        "IQ3_XS": [_rule(name, "IQ3_XXS", range(layers // 8, 7 * layers // 8)) for name in (_GATE, _UP)],
        "IQ3_M": [_rule(_DOWN, "Q4_K", _favoured_layers(layers) if model.experts == 8 else first_eighth)],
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
