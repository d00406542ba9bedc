"""gpt-oss as it is published, with its experts in MXFP4."""

import numpy as np
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from skerry.planning import plan_formats
from tests.llama_cpp import convert, llama_quantize_types
from tests.models.editing import edited
from tests.models.running import PROMPT, TOKENS, assert_same_logits, load, torch_logits
from tests.quantizing import quantize_fast
from tests.tiny import load_reference, reference_logits


@pytest.fixture(scope="module")
def published(tiny, tmp_path_factory):
    """A folder with random blocks, and the logits of the model that transformers decodes them to."""
    generator, decoded = torch.Generator().manual_seed(0), {}

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj") and ".experts." in name]:
            experts, columns, rows = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, rows, columns // 32, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(119, 123, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            decoded[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    source = tiny("gpt-oss").folder
    folder = edited(source, tmp_path_factory.mktemp("mxfp4"), pack, quantization_config={"quant_method": "mxfp4"})
    plain = edited(source, tmp_path_factory.mktemp("decoded"), lambda tensors: tensors.update(decoded))
    return folder, reference_logits(load_reference(plain), TOKENS)


def expert_formats(formats):
    return {format.name for weight, format in formats if weight.role == "expert" and len(weight.shape) == 3}


def test_the_folder_runs_packed(published, make_executor):
    folder, expected = published
    model = load(folder)
    assert expert_formats((weight, weight.format) for weight in model.decoder.weights) == {"MXFP4"}
    assert_same_logits(torch_logits(model), expected)
    assert np.median(abs(make_executor(model.decoder).run([PROMPT]) - expected)) < 0.02  # the CPU rounds activations


def test_integer_schemes_copy_the_experts_and_float_schemes_decode_them(published, tmp_path):
    folder, expected = published
    model = load(folder)
    written = load(quantize_fast(model, tmp_path / "small.gguf", "Q4_K_M").path)
    assert expert_formats((weight, weight.format) for weight in written.decoder.weights) == {"MXFP4"}
    for ours, theirs in zip(written.decoder.weights, model.decoder.weights, strict=True):
        if ours.role == "expert":
            np.testing.assert_array_equal(ours.floats(), theirs.floats())
    assert_same_logits(torch_logits(load(quantize_fast(model, tmp_path / "f.gguf", "F32").path)), expected)


def test_llama_cpp_converts_and_quantizes_it_alike(published, llama_cpp, tmp_path):
    folder, expected = published
    convert(llama_cpp, [folder], tmp_path)
    assert_same_logits(torch_logits(load(tmp_path / "0.gguf")), expected)
    planned = {weight.gguf_name: format.name for weight, format in plan_formats(load(folder), "Q8_0").items()}
    assert planned == llama_quantize_types(llama_cpp, tmp_path / "0.gguf", "MXFP4_MOE")
