import copy
import functools
import operator

import pytest
import torch
from safetensors.torch import load_file

from skerry.checkpoints import open_checkpoint
from skerry.errors import SkerryError
from skerry.layouts import check_quantization, compressed_targets, plain_tensors
from tests.layouts.make_fixtures import FIXTURES
from tests.layouts.support import config_of, edited, weights

GROUP = "config_groups.group_0"


def with_code(code, codes):
    codes.view(torch.uint8)[-1, 3] = code
    return codes


def with_setting(config, path, value):
    config = copy.deepcopy(config)
    *outer, key = path
    functools.reduce(operator.getitem, outer, config["quantization_config"])[key] = value
    return config


@pytest.mark.parametrize(
    ("fixture", "key", "value", "message"),
    [
        ("awq", "quant_method", "hqq", "method hqq is not supported. Supported: gptq, awq, auto-round, compressed"),
        ("awq", "version", "gemv", 'version = "gemv" is not supported. Supported: "gemm"'),
        ("awq", "bits", 8, "bits = 8"),
        ("gptq_mixed", "bits", 5, "bits = 5 is not supported. Supported: 2, 3, 4, 8"),
        ("gptq_mixed", "checkpoint_format", "marlin", "marlin.*gptq_v2"),
        ("gptq_mixed", "pack_dtype", "int16", "int16"),
        ("gptq_mixed", "group_size", "128", "group_size is .*must be a number"),
        ("gptq_mixed", "dynamic", {"+:.*": {"bits": 6}}, "bits = 6"),
        ("gptq_mixed", "dynamic", {str(n): {"group_size": n} for n in range(1, 99)}, "mix of 98 group sizes"),
        ("auto_round_mixed", "packing_format", "auto_round:mlx", "auto_round:mlx"),
        ("auto_round_mixed", "data_type", "nv_fp", "nv_fp"),
        ("auto_round_mixed", "act_bits", 4, "act_bits = 4"),
        ("auto_round_mixed", "rotation_config", {"block_size": 32}, "rotation_config"),
        ("fp8_block", "fmt", "e5m2", "e5m2"),
        ("fp8_block", "weight_block_size", [128, 0], "weight_block_size"),
        ("ct_mxfp4", "format", "nvfp4-pack-quantized", "nvfp4.*Supported: .*mxfp4"),
        ("ct_w8a16", "sparsity_config", {"format": "sparse-24-bitmask"}, "sparse-24"),
        ("ct_w8a16", "transform_config", {"config_groups": {"u": {"apply": [{"location": "input"}]}}}, "rotates"),
        ("ct_w8a16", f"{GROUP}.weights.strategy", "tensor_group", "tensor_group"),
        ("ct_w8a8_dynamic", f"{GROUP}.input_activations.num_bits", 4, "input_activations.num_bits = 4"),
        ("ct_w8a8_dynamic", f"{GROUP}.input_activations.strategy", "group", "input_activations.strategy"),
    ],
)
def test_the_config_alone_refuses_a_variant_by_name(fixture, key, value, message):
    with pytest.raises(SkerryError, match=f"^config.json: .*{message}"):
        check_quantization(with_setting(config_of(fixture), key.split("."), value), "config.json")


def paths(table):
    for key, value in table.items():
        yield (key,)
        yield from ((key, *path) for path in (paths(value) if isinstance(value, dict) else ()))


@pytest.mark.parametrize("fixture", ["gptq_mixed", "awq", "auto_round_mixed", "ct_w8a8_static", "fp8_block"])
def test_no_config_value_gives_another_kind_of_error(fixture):
    config, refused = config_of(fixture), 0
    for path in paths(config["quantization_config"]):
        for value in (None, True, -7, 2**70, 0.5, "x", [], [[1]], {}, {"a": 1}):
            try:
                check_quantization(with_setting(config, path, value), "config.json")
            except SkerryError:
                refused += 1
    assert refused > 20


DAMAGE = {
    "missing": lambda tensor: None,
    "longer": lambda tensor: torch.cat([tensor, tensor[..., :1]], -1),
    "taller": lambda tensor: torch.cat([tensor, tensor[:1]]),
    "retyped": lambda tensor: torch.zeros(tensor.shape, dtype=torch.int16),
}


@pytest.mark.parametrize(
    ("fixture", "suffixes"),
    [
        ("gptq_ordered", "q_proj.qzeros q_proj.scales"),
        ("awq", "q_proj.qzeros q_proj.scales"),
        ("ct_w4a16_asymmetric", "weight_packed weight_shape weight_zero_point"),
        ("ct_w4a16_ordered", "weight_g_idx"),
        ("ct_w8a8_static", "weight_scale input_scale"),
        ("ct_mxfp4", "weight_packed"),
        ("fp8_fused", "weight_scale_inv"),
        ("mxfp4", "_scales"),
    ],
)
@pytest.mark.parametrize("damage", DAMAGE)
def test_each_companion_tensor_is_checked(tmp_path, fixture, suffixes, damage):
    for suffix in suffixes.split():
        with pytest.raises(SkerryError):
            plain_tensors(open_checkpoint(edited(tmp_path, fixture, {suffix: DAMAGE[damage]})))


@pytest.mark.parametrize(
    ("fixture", "suffix", "change", "message"),
    [
        ("gptq_ordered", "g_idx", lambda groups: groups + 1, "g_idx.* 32 columns in each group"),
        ("gptq_ordered", "g_idx", lambda groups: groups * 0, "g_idx.* 32 columns in each group"),
        ("gptq_ordered", "g_idx", lambda groups: groups[:32], r"g_idx has the shape \[32\]"),
        ("gptq_ordered", "qzeros", lambda words: words + 1, "qzeros.*sym and checkpoint_format"),
        ("gptq_ordered", "scales", lambda scales: scales / 0, "scales.*infinite"),
        ("ct_w8a16", "weight_shape", lambda shape: -shape, "weight_packed has the shape"),
        ("fp8_fused", "scale_inv", lambda scales: scales * torch.nan, "scale_inv.*not a number"),
        ("fp8_block", "q_proj.weight", functools.partial(with_code, 0x7F), "q_proj.weight.*not a number"),
        ("ct_fp8_channel", "up_proj.weight", functools.partial(with_code, 0xFF), "up_proj.weight.*not a number"),
        ("mxfp4", "_scales", lambda scales: scales | 255, "_scales.*not a number"),
    ],
)
def test_bad_values_are_refused_by_tensor(tmp_path, fixture, suffix, change, message):
    with pytest.raises(SkerryError, match=message):
        weights(edited(tmp_path, fixture, {suffix: change}))


def test_static_input_scale_must_be_positive(tmp_path):
    parts = plain_tensors(open_checkpoint(edited(tmp_path, "ct_w8a8_static", {"input_scale": torch.zeros_like})))
    with pytest.raises(SkerryError, match="input_scale' is 0"):
        parts["model.layers.0.mlp.up_proj.weight"].format.input_rounding.static()


def test_codes_are_never_taken_for_weights(tmp_path):
    (edited(tmp_path, "fp8_fused") / "config.json").write_text("{}")
    with pytest.raises(SkerryError, match="is F8_E4M3, and no quantization_config"):
        weights(tmp_path)


def test_integer_buffers_pass_through(tmp_path):
    name = "model.layers.0.mlp.up_proj.weight_shape"
    folder = edited(tmp_path, "ct_w8a16", {"weight_packed": DAMAGE["missing"], "weight_scale": DAMAGE["missing"]})
    assert weights(folder)[name].tolist() == load_file(FIXTURES / "ct_w8a16" / "model.safetensors")[name].tolist()


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(", "missing"),
        ("a{99999999}", "repeat too much"),
        ("(" * 40 + "ab" + "c)+" * 40, "repeat too much"),
        ("(?x)a{9 999 999}", "special group"),
        ("(?R)", "special group"),
        ("(?:.|.)*[!?]", "takes too long"),
    ],
)
def test_a_target_that_is_no_plain_pattern_is_named(tmp_path, monkeypatch, pattern, cause):
    monkeypatch.setattr(compressed_targets, "_FIRST_SECONDS", 0.05)
    (group,) = config_of("ct_w8a16")["quantization_config"]["config_groups"].values()
    groups = {"a": group, "b": group | {"targets": [f"re:{pattern}"]}}
    with pytest.raises(SkerryError, match=f"the target 're:.*{cause}"):
        weights(edited(tmp_path, "ct_w8a16", config_groups=groups))
