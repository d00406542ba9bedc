"""What published checkpoints do that transformers and today's converter do not."""

import gguf
import numpy as np
import pytest
import torch

from skerry.checkpoints import open_checkpoint, read_json
from skerry.errors import SkerryError
from tests.models.editing import ABSENT, edited, export, exported_tensors, write_plain_gguf
from tests.models.running import PROMPT, TOKENS, assert_same_logits, load, torch_logits
from tests.models.variants.llama import YARN
from tests.quantizing import quantize_fast
from tests.tiny import load_reference, reference_logits


def assert_is_variant(path, variant):
    assert_same_logits(torch_logits(load(path)), variant.logits)


@pytest.mark.parametrize(
    ("variant", "config"),
    [
        ("qwen3-moe", {"rope_theta": 500, "rope_scaling": YARN, "num_experts": 7, "num_local_experts": ABSENT}),
        ("qwen2", {"rope_theta": 500, "sliding_window": 8, "max_window_layers": 0, "layer_types": ABSENT}),
        ("qwen2", {"rope_theta": 500, "rope_scaling": {"type": "mrope", "mrope_section": [8, 8, 8]}}),
        ("qwen3-windows-biases", {"rope_theta": 500, "layer_types": ABSENT}),
        ("qwen2-moe-windows-dense-layers", {"rope_theta": 500, "layer_types": ABSENT, "qkv_bias": ABSENT}),
        ("glm4-moe", {"rope_theta": 500, "rope_scaling": None, "partial_rotary_factor": 0.5}),
        ("minimax-m2", {"rope_theta": 500, "partial_rotary_factor": ABSENT, "rotary_dim": 24}),
        ("gpt-oss", {"rope_theta": 500, "rope_scaling": YARN | {"truncate": False}, "layer_types": ABSENT}),
    ],
)
def test_configs_from_before_transformers_5(tiny, tmp_path, variant, config):
    assert_is_variant(edited(tiny(variant).folder, tmp_path, rope_parameters=ABSENT, **config), tiny(variant))


@pytest.mark.parametrize(("old", "new"), [("model.", "model.language_model."), ("", "language_model.")])
def test_a_multimodal_wrapper(tiny, tmp_path, old, new):
    def wrap(tensors):
        for name in [name for name in tensors if name.startswith(old)]:
            tensors[new + name.removeprefix(old)] = tensors.pop(name)
        tensors["model.visual.blocks.0.norm1.weight"] = tensors["mtp.fc.weight"] = torch.ones(3)

    text = read_json(tiny("qwen3").folder / "config.json")
    outer = dict.fromkeys(text.keys() - {"model_type"}, ABSENT)
    assert_is_variant(edited(tiny("qwen3").folder, tmp_path, wrap, text_config=text, **outer), tiny("qwen3"))


def test_experts_of_one_layer_in_different_formats(tiny, tmp_path, make_executor):
    def mix(tensors):
        tensors |= {name: values.half() for name, values in tensors.items() if ".experts.2." in name}

    model = load(edited(tiny("mixtral").folder, tmp_path, mix))
    assert {part.format.name for part in model.decoder.blocks[0].feedforward.experts.up.weight.parts} == {"F16", "F32"}
    expected = reference_logits(load_reference(tmp_path), TOKENS)
    for loaded in (model, load(quantize_fast(model, tmp_path / "model.gguf", "F32").path)):
        assert_same_logits(make_executor(loaded.decoder).run([PROMPT]), expected)


def test_only_declared_prediction_layers_are_skipped(tiny, tmp_path):
    def with_layer(index):
        added = {f"model.layers.{index}.eh_proj.weight": torch.ones(2, 2)}
        return edited(
            tiny("glm4-moe").folder, tmp_path, lambda stored: stored.update(added), num_nextn_predict_layers=1
        )

    assert_is_variant(with_layer(3), tiny("glm4-moe"))
    with pytest.raises(SkerryError, match=r"does not use model\.layers\.4\.eh_proj"):
        load(with_layer(4))


def test_a_gguf_with_a_prediction_layer_runs_and_is_quantized_without_it(tiny, tmp_path):
    model = load(tiny("glm4-moe").folder)
    counts = {"glm4moe.block_count": 4, "glm4moe.nextn_predict_layers": 1}
    metadata = model.gguf_metadata() | {k: gguf.GGUFValue(v, gguf.GGUFValueType.UINT32) for k, v in counts.items()}
    tensors = exported_tensors(model) | {"blk.3.nextn.enorm.weight": np.ones(192, np.float32)}
    source = write_plain_gguf(tmp_path / "source.gguf", metadata, tensors)
    written = quantize_fast(load(source), tmp_path / "out.gguf", "F32").path
    assert [open_checkpoint(written).metadata.get(key) for key in counts] == [3, None]
    for path in (source, written):
        assert_is_variant(path, tiny("glm4-moe"))


def test_a_mixtral_gguf_with_a_tensor_for_each_expert(tiny, tmp_path):
    model = load(tiny("mixtral").folder)
    tensors = exported_tensors(model)
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{expert}"): rows for expert, rows in enumerate(tensors.pop(name))}
    assert_is_variant(write_plain_gguf(tmp_path / "model.gguf", model.gguf_metadata(), tensors), tiny("mixtral"))


def test_a_qwen2_moe_gguf_that_states_no_expert_widths(tiny, tmp_path):
    model = load(tiny("qwen2-moe").folder)
    metadata = {key: value for key, value in model.gguf_metadata().items() if "expert_" not in key or "count" in key}
    tensors = {name: values.squeeze() for name, values in exported_tensors(model).items()}
    assert_is_variant(write_plain_gguf(tmp_path / "model.gguf", metadata, tensors), tiny("qwen2-moe"))


def test_gpt_oss_with_its_experts_one_by_one(tiny, tmp_path):
    def split(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            module, _, fused = name.rpartition(".")
            suffix, parts = "bias" if "bias" in fused else "weight", ["gate", "up"] if "gate" in fused else ["down"]
            for expert, values in enumerate(tensors.pop(name)):
                for index, part in enumerate(parts):
                    tensors[f"{module}.{expert}.{part}_proj.{suffix}"] = values.t()[index :: len(parts)]

    assert_is_variant(edited(tiny("gpt-oss").folder, tmp_path, split), tiny("gpt-oss"))


def test_yarn_lengthens_the_context_of_a_config_that_only_turns_it_on(tiny, tmp_path):
    """As Qwen3's model cards ask: max_position_embeddings stays at 40,960, and the model then takes 131,072 tokens."""
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    model = load(edited(tiny("qwen3").folder, tmp_path, max_position_embeddings=40960, rope_scaling=yarn))
    assert model.decoder.context == load(export(model, tmp_path / "model.gguf")).decoder.context == 131072
