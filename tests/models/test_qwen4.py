"""What is particular to residual streams and n-gram tables. Their variants also take every test of a forward pass."""

import json
import sys
import tracemalloc
from contextlib import closing
from itertools import pairwise

import gguf
import numpy as np
import pytest
import torch
import transformers

import skerry
from skerry.api.inspection import inspect
from skerry.api.placing import footprint
from skerry.backends.cpu.executor import CpuExecutor
from skerry.backends.ngram_lookup import NgramLookup
from skerry.executor import Chunk
from skerry.layers.decoder import find
from skerry.models import check_config
from skerry.ops import NgramTable
from skerry.planning import plan_formats
from skerry.planning.placement import Device, Hardware, plan_limits, plan_placement
from skerry.rules import SCHEMES
from tests.llama_cpp import llama_quantize_types
from tests.models.editing import ABSENT, edited, exported_tensors, write_plain_gguf
from tests.models.running import LIMITS, PAGES, PROMPT, TOKENS, assert_same_logits, load, torch_logits
from tests.models.variants.qwen4 import END_OF_TEXT, QWEN4
from tests.processes import python
from tests.quantizing import quantize_fast
from tests.tiny import load_reference, reference_logits, save_tiny

MODULE = "model.layers.2.ple.ple_embedding"
TABLE = f"{MODULE}.ngram_embedding"


def table_of(model, layer=2):
    return model.decoder.blocks[layer].ngrams.table


def take_table(tensors):
    return torch.cat([tensors.pop(f"{TABLE}.shard_{index}.weight") for index in range(12)])


@pytest.mark.parametrize(("variant", "layer"), [("qwen4-exp", 2), ("qwen4-moe-two-tables", 0)])
def test_rows_are_those_of_transformers_however_sequences_are_cut(tiny, variant, layer):
    rng, lookup = np.random.default_rng(1), NgramLookup(table_of(load(tiny(variant).folder), layer))
    for _ in range(5):  # the slots are used again
        tokens = np.where(rng.random((3, 40)) < 0.25, END_OF_TEXT, rng.integers(0, 331, (3, 40)))
        expected = tiny(variant).reference.model.layers[layer].ple.ple_embedding(torch.tensor(tokens), None).detach()
        for start, end in pairwise(sorted({0, 1, 2, 40, *rng.integers(0, 40, 12).tolist()})):
            slots = rng.permutation(3).tolist()
            rows = lookup.rows([Chunk(tokens[slot, start:end].tolist(), start, (), 0, slot) for slot in slots])
            np.testing.assert_array_equal(rows, expected[slots, start:end].flatten(0, 1))


def test_ranges_of_blocks_pass_on_every_stream(tiny, make_executor):
    decoder = load(tiny("qwen4-exp").folder).decoder
    first, last = make_executor(decoder, range(2)), make_executor(decoder, range(2, 3))
    for start, end in pairwise([0, 100, 101, 150]):
        chunks = [Chunk(TOKENS[start:end], start, PAGES, 1)]
        assert_same_logits(last.run(chunks, first.run(chunks)), tiny("qwen4-exp").logits[end - 1 : end])


def test_the_cpu_gives_the_same_bits_whatever_the_batch_chunks_and_threads(tiny):
    decoder = load(tiny("qwen4-exp").folder).decoder
    with closing(CpuExecutor(decoder, LIMITS, threads=1)) as executor:
        whole = executor.run([PROMPT]).copy()
    with closing(CpuExecutor(decoder, LIMITS, threads=3)) as executor:
        for start, end in pairwise([0, 1, 2, 70, 71, 150]):
            chunks = [Chunk(TOKENS[3:9], 0, (0,), 0, 1), Chunk(TOKENS[start:end], start, PAGES, end - start)]
            np.testing.assert_array_equal(executor.run(chunks), whole[start:end])


def test_the_published_form(tiny, tmp_path):
    text = tiny("qwen4-exp").reference
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 192}
    config = transformers.Qwen4ExpConfig(text_config=text.config.to_dict(), vision_config=vision)
    whole = transformers.Qwen4ExpForConditionalGeneration(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(tmp_path, max_shard_size="1MB")
    path = tmp_path / "config.json"
    path.write_text(path.read_text().replace("indexed_attention", "full_attention"))
    check_config(json.loads(path.read_text()))
    assert_same_logits(torch_logits(load(tmp_path)), tiny("qwen4-exp").logits)


def test_a_table_in_one_tensor(tiny, tmp_path):
    edited(tiny("qwen4-exp").folder, tmp_path, lambda tensors: tensors.update({f"{TABLE}.weight": take_table(tensors)}))
    assert_same_logits(torch_logits(load(tmp_path)), tiny("qwen4-exp").logits)


def test_the_defaults_of_transformers(tmp_path):
    """Among them 512 shards, which is more than this table has rows."""
    left_out = ("partial_rotary_factor", "hc_count", "split_ngram_parts", "heads_per_ngram", "output_gate_type")
    config = {key: value for key, value in QWEN4.items() if key not in left_out and "indexer" not in key}
    reference = save_tiny(tmp_path, "qwen4_moe_text", **config | {"ngram_vocab_size_base": 2})
    absent = dict.fromkeys((*left_out, *(key for key in QWEN4 if "indexer" in key), "rope_parameters"), ABSENT)
    edited(tmp_path, tmp_path, **absent, rope_theta=500.0)
    assert_same_logits(torch_logits(load(tmp_path)), reference_logits(reference, TOKENS))


def test_shards_in_fp8_that_share_a_scale(tiny, tmp_path):
    reference, scale = load_reference(tiny("qwen4-exp").folder), torch.tensor([0.0123], dtype=torch.bfloat16)

    def to_fp8(tensors):
        codes = (take_table(tensors) / scale).to(torch.float8_e4m3fn)
        tensors |= {f"{TABLE}.shard_{index}.weight": shard for index, shard in enumerate(codes.chunk(5))}
        tensors[f"{TABLE}.weight_scale"] = scale
        reference.get_parameter(f"{TABLE}.weight").data = codes.float() * scale.float()

    model = load(edited(tiny("qwen4-exp").folder, tmp_path, to_fp8, quantization_config={"quant_method": "fp8"}))
    for each in (model, load(quantize_fast(model, tmp_path / "model.gguf", "F32").path)):
        assert_same_logits(torch_logits(each), reference_logits(reference, TOKENS))


def test_a_quantized_table_is_read_in_its_format(tiny, tmp_path):
    path = quantize_fast(load(tiny("qwen4-exp").folder), tmp_path / "model.gguf", "Q4_K_M").path
    (stored,) = (each for each in gguf.GGUFReader(path).tensors if each.name == "per_layer_token_embd.weight")
    theirs = load_reference(tiny("qwen4-exp").folder).get_submodule(MODULE)
    theirs.ngram_embedding.weight.data = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
    assert stored.tensor_type.name == "Q5_0"
    rows = NgramLookup(table_of(load(path))).rows([Chunk(TOKENS, 0, (), 0)])
    np.testing.assert_array_equal(rows, theirs(torch.tensor([TOKENS]), None)[0].detach())


def test_a_gguf_that_turns_the_index_off_is_limited_to_the_budget(tiny, tmp_path, caplog):
    model = load(tiny("qwen4-exp").folder)
    metadata = model.gguf_metadata()
    metadata["qwen4exp.attention.compress_ratios"].value = [0, 0, 0]
    path = write_plain_gguf(tmp_path / "model.gguf", metadata, exported_tensors(model))
    with skerry.load(path) as dense:
        assert "context is limited to the 24 tokens" in caplog.text
        assert_same_logits(dense.logits(TOKENS[:24]), tiny("qwen4-exp").logits[:24])
        with pytest.raises(skerry.SkerryError, match="24"):
            dense.logits(TOKENS[:25])
    assert exported_tensors(load(path)).keys() == exported_tensors(model).keys()


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"indexer_head_dim": 8}, "less than the 12 rotated channels"),
        ({"indexer_budget": 25}, "indexer_budget .25. is not a multiple"),
        ({"indexer_kv_heads": 2}, "indexer_kv_heads"),
        ({"hc_count": 1}, "hc_count"),
        ({"ple_layer_ids": [4]}, "ple_layer_ids names a layer past"),
        ({"ple_layer_ids": []}, "does not use"),
        ({"ple_embed_dim": 100}, "ple_embed_dim"),
        ({"eos_token_id": None}, "eos_token_id is not set"),
        ({"output_gate_type": "relu"}, "output gate relu"),
        ({"tensors": lambda tensors: tensors.pop(f"{TABLE}.shard_3.weight")}, "a head takes"),
        ({"tensors": lambda tensors: tensors[f"{MODULE}.ngram_heads_vocab_sizes"].zero_()}, "a head takes 0 rows"),
        ({"tensors": lambda tensors: tensors[f"{MODULE}.ngram_heads_offsets"].sub_(1)}, "from -1 on"),
        ({"tensors": lambda tensors: tensors.pop(f"{MODULE}.layer_multipliers")}, "layer_multipliers, which is miss"),
    ],
)
def test_a_model_that_does_not_fit_together_is_refused(tiny, tmp_path, changes, fault):
    with pytest.raises(skerry.SkerryError, match=fault):
        load(edited(tiny("qwen4-exp").folder, tmp_path, **changes))


def with_sparse_table(source, target, rows):
    """A copy whose table is that many rows of BF16 zeros, which take no room on disk."""

    def without_table(tensors):
        take_table(tensors)
        tensors[f"{MODULE}.ngram_heads_vocab_sizes"] = torch.full((6,), rows // 6 - 1)
        tensors[f"{MODULE}.ngram_heads_offsets"] = torch.arange(6) * (rows // 6)

    path = edited(source, target, without_table) / "model.safetensors"
    stored = path.read_bytes()
    start = 8 + int.from_bytes(stored[:8], "little")
    header, end = json.loads(stored[8:start]), len(stored) - start
    header[f"{TABLE}.weight"] = {"dtype": "BF16", "shape": [rows, 32], "data_offsets": [end, end + 64 * rows]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text + stored[start:])
        file.truncate(file.tell() + 64 * rows)
    return target


RUN_RANDOM_TOKENS = """
import random, sys, skerry
random.seed(0)
with skerry.load(sys.argv[1], threads=2) as model:
    for _ in range(10):
        model.logits(random.choices(range(331), k=500))
    print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and /proc")
def test_a_table_of_20_gib_stays_in_its_file(tiny, tmp_path):
    folder = with_sparse_table(tiny("qwen4-exp").folder, tmp_path, (20 << 30) // 64)
    try:
        peak_kib = int(python("-c", RUN_RANDOM_TOKENS, folder).stdout)
        hardware = Hardware(Device("cpu", "cpu", 1 << 30))
        limits, shown = plan_limits(plan_placement(load(folder).decoder, hardware)), inspect(folder)
    finally:
        (folder / "model.safetensors").unlink()
    small = inspect(tiny("qwen4-exp").folder)
    assert peak_kib < 500 << 10
    assert limits.context == shown.context == 512
    assert shown.weight_bytes > shown.unloaded_bytes == 20 << 30
    shards = len(find(load(tiny("qwen4-exp").folder).decoder, NgramTable)[0].weight.parts)
    assert shown.memory_bytes == small.memory_bytes - (shards - 1) * footprint._PART_BYTES  # its table is in one piece
    assert shown.bytes_read_per_token == small.bytes_read_per_token - 6 * 32 * 2  # six rows, in BF16 and not F32


def test_quantizing_holds_little_of_the_table(tiny, tmp_path):
    model = load(with_sparse_table(tiny("qwen4-exp").folder, tmp_path, 2 << 20))  # 256 MiB as floats
    tracemalloc.start()
    try:
        path = quantize_fast(model, tmp_path / "model.gguf", "Q8_0").path
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 64 << 20
    assert table_of(load(path)).weight.nbytes == 34 * (2 << 20)
    path.unlink()


@pytest.mark.parametrize("tied", [False, True])
def test_mixes_give_the_types_that_llama_quantize_does(llama_cpp, tmp_path, tied):
    wide = {"hidden_size": 256, "head_dim": 64, "heads_per_ngram": 2, "tie_word_embeddings": tied}
    layers = {"num_hidden_layers": 8, "layer_types": None}
    save_tiny(tmp_path, "qwen4_exp_text", dtype="bfloat16", **QWEN4 | wide | layers)
    model = load(tmp_path)
    source = quantize_fast(model, tmp_path / "source.gguf", "BF16").path
    for scheme in SCHEMES:
        planned = {weight.gguf_name: format.name for weight, format in plan_formats(model, scheme).items()}
        assert planned == llama_quantize_types(llama_cpp, source, scheme), scheme
