"""The ways in which Hugging Face folders spell the same model."""

from collections.abc import Mapping

import numpy as np
import pytest
import torch
import transformers

import skerry
from skerry.checkpoints import read_json
from skerry.errors import SkerryError
from skerry.models import check_config, rope
from skerry.models import hyperparameters as hp
from skerry.models.builder import Builder
from skerry.models.model import _read_config
from skerry.models.registry import ARCHITECTURES
from skerry.models.tensors import Tensors
from tests.models.editing import ABSENT, edited
from tests.models.running import TOKENS, assert_same_logits, load, torch_logits
from tests.models.variants import VARIANTS
from tests.models.variants.llama import LLAMA3, YARN
from tests.processes import modules_after
from tests.tiny import load_reference, reference_logits, save_tiny


def assert_runs_as_transformers_does(folder):
    assert_same_logits(torch_logits(load(folder)), reference_logits(load_reference(folder), TOKENS))


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"rope_theta": 1500000, "rope_scaling": None},
        {"rope_theta": 5e5, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8192, "factor": 32.0}},
        {"rope_scaling": {"type": "linear", "factor": 2.5}},
        {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4.0}},
        {"rope_scaling": YARN | {"factor": None}},
        {"rope_scaling": YARN | {"truncate": False, "mscale": 0.7}},
        {"rope_scaling": YARN, "original_max_position_embeddings": 32},
        {"rope_theta": 50.0, "rope_parameters": YARN | {"rope_theta": 7e4, "mscale": 1.0, "mscale_all_dim": 0.7}},
        {"rope_theta": 50.0, "rope_parameters": {"rope_type": "default"}},
        {"partial_rotary_factor": 0.5},
    ],
    ids=str,
)
def test_rope_has_the_float32_values_of_transformers(tiny, tmp_path, config):
    folder = edited(tiny("llama").folder, tmp_path, **{"rope_parameters": ABSENT} | config)
    expected = load_reference(folder).model.rotary_emb
    rotation = load(folder).decoder.blocks[0].attention.heads.rotation
    np.testing.assert_array_max_ulp(np.float32(rotation.frequencies), expected.inv_freq.numpy(), maxulp=2)
    assert rotation.magnitude == pytest.approx(expected.attention_scaling)


@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=lambda architecture: architecture.model_type)
def test_defaults_are_those_of_transformers(architecture):
    config = transformers.AutoConfig.for_model(architecture.model_type)
    stated = config.get_text_config()
    for setting, value in architecture.config_defaults.items():
        theirs = next(
            (getattr(stated, key) for key in (setting.config_key, *setting.also) if hasattr(stated, key)), value
        )
        if setting is rope.BASE:
            assert stated.rope_parameters["rope_theta"] == value
        elif isinstance(value, Mapping):
            assert value.items() <= theirs.items()
        elif setting is not hp.WINDOW or getattr(stated, "use_sliding_window", True):  # which would clear the window
            assert theirs == value, setting.config_key


@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=lambda architecture: architecture.model_type)
def test_no_default_of_transformers_is_lacking(architecture):
    """These are the keys that transformers, too, has no default for."""
    needed = {
        "deepseek_v2": {"num_experts_per_tok": 6},
        "glm4_moe": {"head_dim": 128},
        "qwen4_exp": {"indexer_n_heads": 4, "indexer_head_dim": 256, "indexer_budget": 8, "indexer_compress_ratio": 4},
    }
    sparse = {"model_type": architecture.model_type, **needed.get(architecture.model_type, {})}
    full = transformers.AutoConfig.for_model(architecture.model_type).get_text_config().to_dict() | sparse
    assert outline(sparse) == outline(full)


def outline(config):
    """Every setting and shape of a model, without its tensors."""
    architecture, settings = _read_config(config, "config.json")
    return repr(architecture.build(Builder(architecture, settings, Tensors(None))))


@pytest.mark.parametrize(
    ("variant", "config"),
    [
        ("mixtral", {"sliding_window": 41, "use_sliding_window": False}),
        ("gpt-oss", {"rope_parameters": None}),
        ("qwen3-next", {"layer_types": ["mamba", "attention", "mamba"]}),
        ("qwen4-exp", {"layer_types": ["linear_attention", "qwen_sparse_attention", "linear_attention"]}),
    ],
)
def test_unusual_configs_mean_what_they_do_to_transformers(tiny, tmp_path, variant, config):
    assert_runs_as_transformers_does(edited(tiny(variant).folder, tmp_path, **config))


def test_a_null_switch_leaves_qwens_window_off(tiny, tmp_path):
    config = {"use_sliding_window": None, "sliding_window": 8, "max_window_layers": 0, "layer_types": ABSENT}
    assert_same_logits(torch_logits(load(edited(tiny("qwen2").folder, tmp_path, **config))), tiny("qwen2").logits)


def test_kimi_keeps_one_group_unless_the_config_says_more(tiny, tmp_path):
    assert_runs_as_transformers_does(edited(tiny("kimi-linear-unusual").folder, tmp_path, topk_group=ABSENT))


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_shared_experts_of_no_width(tmp_path):
    """transformers saves them as tensors with no elements."""
    architecture, config = VARIANTS["deepseek-v2-lite"]
    save_tiny(tmp_path, architecture, **config | {"n_shared_experts": 0})
    assert_runs_as_transformers_does(tmp_path)


def test_the_zero_biases_that_autogptq_adds(tiny, tmp_path):
    def with_biases(value):
        added = {f"model.layers.1.{name}.bias": torch.zeros(192) for name in ("mlp.down_proj", "self_attn.q_proj")}
        added["model.layers.1.mlp.down_proj.bias"][-1] = value
        return edited(tiny("llama").folder, tmp_path, lambda tensors: tensors.update(added))

    assert_same_logits(torch_logits(load(with_biases(0))), tiny("llama").logits)
    with pytest.raises(SkerryError, match=r"does not use model\.layers\.1\.mlp\.down_proj\.bias\. "):
        load(with_biases(1e-3))


def test_code_in_the_folder_is_never_run(tiny, tmp_path):
    (tmp_path / "custom.py").write_text("open(__file__ + '.ran', 'w')")
    auto_map = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM", "AutoTokenizer"), "custom.Model")
    with skerry.load(edited(tiny("llama").folder, tmp_path, auto_map=auto_map), threads=1) as model:
        assert_same_logits(model.logits(TOKENS), tiny("llama").logits)
    with pytest.raises(SkerryError, match="architecture custom is not supported"):
        skerry.load(edited(tiny("llama").folder, tmp_path, auto_map=auto_map, model_type="custom"))
    assert not list(tmp_path.glob("*.ran"))


def test_keys_left_out_of_the_config(tiny, tmp_path):
    keys = ["rms_norm_eps", "num_experts_per_tok", "hidden_act", "attention_bias", "logits_scaling"]
    keys += [f"{part}_multiplier" for part in ("embedding", "attention", "residual")]
    assert_runs_as_transformers_does(edited(tiny("granite").folder, tmp_path, **dict.fromkeys(keys, ABSENT)))


@pytest.mark.parametrize("config", [{"sliding_window": 512}, {"sliding_window": 8, "use_sliding_window": False}])
def test_a_window_that_hides_nothing(tiny, tmp_path, config):
    assert_same_logits(torch_logits(load(edited(tiny("llama").folder, tmp_path, **config))), tiny("llama").logits)


@pytest.mark.parametrize("parts", [None, ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")])
def test_experts_fused_or_one_by_one_are_the_same_model(tiny, tmp_path, parts):
    def respell(tensors):
        for layer in range(3):
            module = f"model.layers.{layer}.block_sparse_moe"
            gate_up, down = (tensors.pop(f"{module}.{side}_linear.weight") for side in ("input", "output"))
            tensors[f"{module}.router.weight"] = tensors.pop(f"{module}.router.layer.weight")
            if parts is None:
                tensors |= {f"{module}.experts.gate_up_proj": gate_up, f"{module}.experts.down_proj": down}
                continue
            for part, stack in zip(parts, (*gate_up.chunk(2, 1), down), strict=True):
                tensors |= {f"{module}.experts.{index}.{part}.weight": rows for index, rows in enumerate(stack)}

    published, respelt = load(tiny("granite").folder), load(edited(tiny("granite").folder, tmp_path, respell))
    assert [weight.name for weight in respelt.decoder.weights] == [weight.name for weight in published.decoder.weights]
    np.testing.assert_array_equal(torch_logits(respelt), torch_logits(published))


def test_a_tied_head_is_the_embedding(tiny):
    decoder = load(tiny("granite").folder).decoder
    assert decoder.head.projection.weight is decoder.embed.table


def test_a_stored_head_is_used_although_the_config_ties_it(tiny, tmp_path):
    assert_runs_as_transformers_does(edited(tiny("llama").folder, tmp_path, tie_word_embeddings=True))


def test_a_tied_weight_stored_under_the_name_of_the_head(tiny, tmp_path):
    def rename(tensors):
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")

    assert_runs_as_transformers_does(edited(tiny("granite").folder, tmp_path, rename))


def test_saved_rope_buffers_are_skipped(tiny, tmp_path):
    buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(24)}
    folder = edited(tiny("llama").folder, tmp_path, lambda tensors: tensors.update(buffer))
    assert_same_logits(torch_logits(load(folder)), tiny("llama").logits)


def test_good_configs_pass_the_check_before_a_download(tiny):
    for variant in VARIANTS:
        assert check_config(read_json(tiny(variant).folder / "config.json")) is None


def test_building_imports_nothing_slow(tiny):
    script = """
from skerry.checkpoints import open_checkpoint
from skerry.models import build_model
build_model(open_checkpoint(sys.argv[1]))
"""
    assert not {"torch", "transformers", "gguf"} & modules_after(script, tiny("granite").folder)
