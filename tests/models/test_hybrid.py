"""What is particular to models with recurrent state. Their variants also take every test of a forward pass."""

from unittest import mock

import gguf
import numpy as np
import pytest
import torch
import transformers

from skerry import SkerryError
from skerry.backends.torch.ops import TorchOps
from skerry.backends.torch.weights import TorchWeights
from skerry.executor import Chunk
from skerry.layers.decoder import Decoder
from skerry.planning import plan_formats
from skerry.rules import SCHEMES
from tests.llama_cpp import llama_quantize_types
from tests.models.editing import ABSENT, edited, exported_tensors, write_plain_gguf
from tests.models.running import PAGES, PROMPT, TOKENS, assert_same_logits, load, torch_logits
from tests.models.variants.hybrid import HYBRID
from tests.quantizing import quantize_fast
from tests.tiny import load_reference, save_tiny


@pytest.mark.parametrize(
    ("chunks", "fault"),
    [
        ([Chunk([1], 9, PAGES, 1)], "does not continue"),
        ([Chunk([1], 11, PAGES, 1)], "does not continue"),
        ([Chunk([1], 10, PAGES, 1, slot=1)], "does not continue"),
        ([Chunk([1], 10, PAGES, 1), Chunk([1], 0, (0,), 1)], "shared"),
        ([Chunk([1], 0, PAGES, 1, slot=4)], "outside"),
    ],
)
def test_a_chunk_that_does_not_continue_its_slot_is_refused_and_harms_nothing(tiny, make_executor, chunks, fault):
    executor = make_executor(load(tiny("qwen3-next").folder).decoder)
    executor.run([Chunk(TOKENS[:10], 0, PAGES, 0)])
    with pytest.raises(ValueError, match=fault):
        executor.run(chunks)
    assert_same_logits(executor.run([Chunk(TOKENS[10:12], 10, PAGES, 2)]), tiny("qwen3-next").logits[10:12])


def test_after_a_failed_step_a_sequence_can_only_start_again(tiny, make_executor):
    executor = make_executor(load(tiny("qwen3-next").folder).decoder)
    executor.run([Chunk(TOKENS[:10], 0, PAGES, 0)])
    with (
        mock.patch.object(Decoder, "forward", side_effect=KeyboardInterrupt),
        mock.patch("skerry.backends.cpu.program.Program.run", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        executor.run([Chunk([1], 10, PAGES, 1)])
    with pytest.raises(ValueError, match="does not continue"):
        executor.run([Chunk([1], 10, PAGES, 1)])
    assert_same_logits(executor.run([PROMPT]), tiny("qwen3-next").logits)


def test_gradients_flow_through_the_state(tiny):
    decoder, reference = load(tiny("qwen3.5").folder).decoder, load_reference(tiny("qwen3.5").folder)
    sequences, weights = [TOKENS[:20], TOKENS[20:33]], TorchWeights()
    chosen = [weight for weight in decoder.weights if "linear_attn" in weight.name and "A_log" not in weight.name]
    leaves = {weight: torch.tensor(weight.floats(), requires_grad=True) for weight in chosen}
    for weight, leaf in leaves.items():
        weights.substitute(weight, leaf)
    ours = decoder.forward(TorchOps(weights, [Chunk(tokens, 0, (), len(tokens)) for tokens in sequences]))
    theirs = torch.cat([reference(torch.tensor([tokens]), use_cache=False).logits[0] for tokens in sequences])
    (ours.logsumexp(-1).sum() + theirs.logsumexp(-1).sum()).backward()
    assert len(leaves) == 16
    for weight, leaf in leaves.items():
        torch.testing.assert_close(leaf.grad, reference.get_parameter(weight.name).grad.squeeze(), rtol=1e-3, atol=1e-3)


def test_the_text_model_of_a_multimodal_checkpoint(tiny, tmp_path):
    text = tiny("qwen3.5").reference
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 192}
    config = transformers.Qwen3_5MoeConfig(text_config=text.config.to_dict(), vision_config=vision)
    whole = transformers.Qwen3_5MoeForConditionalGeneration(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(tmp_path)
    edited(tmp_path, tmp_path, lambda tensors: tensors.update({"mtp.fc.weight": torch.zeros(192, 384)}))
    assert_same_logits(torch_logits(load(tmp_path)), tiny("qwen3.5").logits)


def test_a_config_with_an_interval_in_place_of_layer_types(tiny, tmp_path):
    old = {"rope_parameters": ABSENT, "rope_theta": 500, "partial_rotary_factor": ABSENT}
    edited(tiny("qwen3-next").folder, tmp_path, layer_types=ABSENT, full_attention_interval=2, **old)
    assert_same_logits(torch_logits(load(tmp_path)), tiny("qwen3-next").logits)


def test_an_older_gguf_that_keeps_the_input_projections_fused(tiny, tmp_path):
    model = load(tiny("qwen3-next").folder)
    tensors, metadata = exported_tensors(model), model.gguf_metadata()
    del metadata["qwen3next.attention.recurrent_layers"]
    metadata["qwen3next.full_attention_interval"] = gguf.GGUFValue(2, gguf.GGUFValueType.UINT32)
    for layer in (0, 2):
        del tensors[f"blk.{layer}.attn_qkv.weight"], tensors[f"blk.{layer}.attn_gate.weight"]
        fused = tiny("qwen3-next").reference.model.layers[layer].linear_attn.in_proj_qkvz.weight
        tensors[f"blk.{layer}.ssm_in.weight"] = np.array(fused.detach().numpy())
    older = load(write_plain_gguf(tmp_path / "model.gguf", metadata, tensors))
    assert_same_logits(torch_logits(older), tiny("qwen3-next").logits)


@pytest.mark.parametrize(
    ("config", "fault"),
    [
        ({"linear_num_key_heads": 4}, "not a multiple of linear_num_key_heads"),
        ({"linear_conv_kernel_dim": 5}, "conv1d.weight has the shape"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type = sigmoid"),
        ({"linear_key_head_dim": 10**9}, "linear_key_head_dim"),
        ({"layer_types": ["linear_attention", "conv", "linear_attention"]}, "layer type conv"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tiny, tmp_path, config, fault):
    with pytest.raises(SkerryError, match=fault):
        load(edited(tiny("qwen3-next").folder, tmp_path, **config))


@pytest.mark.parametrize("architecture", ["qwen3_next", "qwen3_5_moe_text"])
def test_mixes_give_the_types_that_llama_quantize_does(architecture, llama_cpp, tmp_path):
    wide = {"hidden_size": 256, "head_dim": 64, "num_key_value_heads": 1, "shared_expert_intermediate_size": 256}
    wide |= {"linear_num_value_heads": 8, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
    save_tiny(tmp_path, architecture, dtype="bfloat16", **HYBRID | wide | {"num_hidden_layers": 8, "layer_types": None})
    model = load(tmp_path)
    source = quantize_fast(model, tmp_path / "source.gguf", "BF16").path
    for scheme in SCHEMES:
        planned = {weight.gguf_name: format.name for weight, format in plan_formats(model, scheme).items()}
        assert planned == llama_quantize_types(llama_cpp, source, scheme), scheme
