import pytest

from skerry.errors import SkerryError
from skerry.formats import F16, F32
from skerry.planning import plan_formats
from skerry.rules import SCHEMES, Match, Rule, deciding_rule, scheme_named
from tests.llama_cpp import llama_quantize_types
from tests.models.running import load
from tests.models.variants import VARIANTS
from tests.quantizing import quantize_fast
from tests.tiny import save_tiny


def test_every_condition_of_a_match_must_hold(dense):
    def names(**conditions):
        return {weight.name for weight in load(dense).decoder.weights if Match(**conditions).holds_for(weight)}

    assert names(name="*embed_tokens*") == names(role="embedding") == {"model.embed_tokens.weight"}
    assert names(role="mlp", layers=range(1, 2), regex="(up|down)_") == {
        "model.layers.1.mlp.up_proj.weight",
        "model.layers.1.mlp.down_proj.weight",
    }
    assert names(role="head", layers=range(9)) == names(name="embed_tokens") == set()


def test_the_first_rule_that_gives_a_setting_wins(dense):
    rules = [Rule(Match()), Rule(Match(role="head"), F32), Rule(Match(), F16), Rule(Match(), F32)]
    assert deciding_rule(rules, load(dense).decoder.embed.table, "format") is rules[2]


def test_schemes_are_found_in_any_case_and_misspellings_get_the_nearest():
    assert [scheme_named(name) for name in ("q4_k", "Iq4_xS", "bf16")] == ["Q4_K_M", "IQ4_XS", "BF16"]
    with pytest.raises(SkerryError, match="Did you mean Q4_K_M"):
        scheme_named("Q4KM")


def test_without_a_scheme_weights_stay_as_they_are(dense):
    assert {format.name for format in plan_formats(load(dense), None).values()} == {"BF16"}


def test_small_and_sensitive_weights_stay_float32(mixture):
    plan = plan_formats(load(mixture), "Q2_K")
    assert {weight.role for weight, format in plan.items() if format is F32} == {"norm", "router"}


@pytest.mark.parametrize("columns", [576, 896, 1408, 1856, 2688])
def test_rows_that_256_does_not_divide_still_take_an_integer_format(tmp_path, columns):
    save_tiny(tmp_path, hidden_size=32, intermediate_size=columns, num_hidden_layers=1)
    model = load(tmp_path)
    (down,) = (weight for weight in model.decoder.weights if weight.shape[-1] == columns)
    for scheme in set(SCHEMES) - {"F32", "F16", "BF16"}:
        assert plan_formats(model, scheme)[down].block == 32, scheme


WIDE = {"hidden_size": 256, "intermediate_size": 256}
SHAPES = {
    "deep": ("llama", WIDE | {"num_hidden_layers": 19, "num_key_value_heads": 1, "attention_bias": True}),
    "70B's depth": ("llama", WIDE | {"num_hidden_layers": 80, "intermediate_size": 32, "head_dim": 8}),
    "narrow": ("llama", {"intermediate_size": 80, "tie_word_embeddings": True}),
    "eight experts": ("granitemoe", WIDE | {"num_local_experts": 8}),
    "deep with shared experts": (VARIANTS["qwen2-moe"][0], VARIANTS["qwen2-moe"][1] | WIDE | {"num_hidden_layers": 16}),
    "experts": ("granitemoe", WIDE | {"num_hidden_layers": 8, "num_local_experts": 3}),
}
for variant in ("qwen2", "qwen2-moe", "qwen3", "qwen3-moe", "mixtral", "olmoe", "glm4-moe", "minimax-m2", "gpt-oss"):
    SHAPES[variant] = (VARIANTS[variant][0], VARIANTS[variant][1] | WIDE | {"head_dim": 64})


@pytest.mark.parametrize("shape", SHAPES)
def test_mixes_give_the_types_that_llama_quantize_does(shape, llama_cpp, tmp_path):
    architecture, config = SHAPES[shape]
    save_tiny(tmp_path, architecture, dtype="bfloat16", **config)
    model = load(tmp_path)
    source = quantize_fast(model, tmp_path / "source.gguf", "BF16").path
    for scheme in SCHEMES:
        planned = {weight.gguf_name: format.name for weight, format in plan_formats(model, scheme).items()}
        assert planned == llama_quantize_types(llama_cpp, source, scheme), scheme
