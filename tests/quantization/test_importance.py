import numpy as np
import pytest
import torch

import skerry
from skerry import SkerryError
from skerry.quantization.calibration.importance_matrix import read_importance
from tests.models.running import load
from tests.processes import run
from tests.quantization.importance_files import ENTRIES, QUERY, UP, WEIGHTS, legacy_bytes, write_gguf
from tests.text.tiny_tokenizer import save_tokenizer
from tests.tiny import save_tiny


def test_sums_become_means_and_an_unused_expert_takes_its_layers(tmp_path):
    found = read_importance(write_gguf(tmp_path / "i.dat", ENTRIES), WEIGHTS)
    assert {weight: means.tolist() for weight, means in found.items()} == {
        QUERY: [1, 2, 3, 0],
        UP: [[1, 2], [2, 2], [5, 2]],
    }


@pytest.mark.parametrize("unused", [0, 4])
def test_the_legacy_form_marks_an_unused_expert_with_ones_or_zeros(tmp_path, unused):
    (tmp_path / "i").write_bytes(legacy_bytes(4, [4, 8, unused, unused, 20, 8]))
    assert read_importance(tmp_path / "i", WEIGHTS)[UP].tolist() == [[1, 2], [3, 2], [5, 2]]


def test_a_fused_matrix_serves_its_parts(tmp_path):
    fused = dict(zip(["blk.0.attn_qkv.weight", "blk.0.ffn_gate_up_exps.weight"], ENTRIES.values(), strict=True))
    assert set(read_importance(write_gguf(tmp_path / "i", fused), WEIGHTS)) == {QUERY, UP}


@pytest.mark.parametrize("content", [b"", b"GGUF is a file format.", b'{"text": "a"}', "Words".encode("utf-32-le")])
def test_text_is_not_an_importance_matrix(tmp_path, content):
    (tmp_path / "i.gguf").write_bytes(content)
    assert read_importance(tmp_path / "i.gguf", WEIGHTS) is None


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({QUERY.gguf_name: ([[1, 2]], [3])}, "another model: its blk.0.attn_q.weight has 2 values.* 4 columns"),
        ({UP.gguf_name: ([[1, 2, 3]] * 2, [3, 3])}, "another model: its blk.0.ffn_up_exps.weight"),
        ({"blk.0.ssm_in.weight": ([[1, 2]], [3])}, "another model.*ssm_in"),
        (ENTRIES | {"blk.5.attn_q.weight": ([[1, 2, 3, 4]], [3])}, "another model: it has 6 layers"),
        ({QUERY.gguf_name: ([[1, 2, np.nan, 4]], [3])}, "attn_q.weight.*not finite"),
        ({QUERY.gguf_name: ([[1, 2, 3, 4]], [])}, "attn_q.weight.*lacks"),
        ({}, "holds no importance matrix"),
    ],
)
def test_refusals(tmp_path, entries, cause):
    with pytest.raises(SkerryError, match=f"wrong.gguf.*{cause}"):
        read_importance(write_gguf(tmp_path / "wrong.gguf", entries), WEIGHTS)


def test_a_legacy_file_that_is_cut_anywhere_is_refused(tmp_path):
    whole = legacy_bytes(4, [1, 2, 3, 4, 5, 6])
    for size in range(11, len(whole)):
        (tmp_path / "i").write_bytes(whole[:size])
        with pytest.raises(SkerryError, match="cut short"):
            read_importance(tmp_path / "i", WEIGHTS)


@pytest.mark.parametrize("form", ["gguf", "dat"])
def test_llama_cpps_files_give_the_inputs_that_transformers_sees(llama_cpp, tmp_path, form):
    tokenizer = save_tokenizer(tmp_path / "model")
    reference = save_tiny(tmp_path / "model", "granitemoe", vocab_size=320, bos_token_id=0, eos_token_id=1)
    skerry.quantize(tmp_path / "model", tmp_path / "model.gguf", scheme="F32", effort="fast")
    text = "The quick brown fox jumps over the lazy dog, and then does it all again. " * 4
    (tmp_path / "text").write_text(text)
    options = ["-m", "model.gguf", "-f", "text", "-o", "out", "--output-format", form, "-c", "64", "-b", "64"]
    run(llama_cpp / "bin/llama-imatrix", *options, "--chunks", 1, "-t", 1, "--no-ppl", cwd=tmp_path)

    inputs = []
    reference.model.layers[0].self_attn.o_proj.register_forward_pre_hook(lambda _, given: inputs.append(given[0][0]))
    with torch.no_grad():
        reference(torch.tensor([tokenizer.encode(text).ids[:64]]))
    found = read_importance(tmp_path / "out", load(tmp_path / "model").decoder.weights)
    by_name = {weight.gguf_name: means for weight, means in found.items()}
    np.testing.assert_allclose(by_name["blk.0.attn_output.weight"], inputs[0].square().mean(0), rtol=0.02)
    assert by_name["blk.1.ffn_up_exps.weight"].shape == (
        reference.config.num_local_experts,
        reference.config.hidden_size,
    )
