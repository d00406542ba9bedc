import re
import shutil
import signal
import threading

import gguf
import numpy as np
import pytest

from skerry.checkpoints.gguf_writer import PlannedTensor, typed_metadata, write_gguf
from skerry.errors import SkerryError
from skerry.formats import GGUF_FORMATS
from skerry.quantization.exports.gguf_metadata import recipe_metadata
from skerry.quantization.rounding import pieces
from skerry.rules import SCHEMES
from tests.llama_cpp import assert_llama_bench_runs
from tests.models.running import load
from tests.quantization.models import copy_with_value
from tests.quantizing import quantize_fast


def quantize(source, out, scheme="Q4_K_M", **options):
    return quantize_fast(load(source), out, scheme, **options)


@pytest.fixture(params=["dense", "mixture"])
def folder(request):
    return request.getfixturevalue(request.param)


def test_the_file_holds_the_model(folder, tmp_path):
    summary = quantize(folder, tmp_path / "modèle 1.gguf", "q4_k")
    reader, model = gguf.GGUFReader(summary.path), load(folder)
    written = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    assert len(written) == sum(summary.formats.values()) == len(model.decoder.weights)
    for weight in model.decoder.weights:
        expected = model.gguf_weight(weight).floats()
        assert np.linalg.norm(written[weight.gguf_name] - expected) < 0.075 * np.linalg.norm(expected)
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_K_M
    assert reader.fields["general.quantization_version"].contents() == 2
    assert reader.fields["general.name"].contents() == folder.name
    assert (summary.scheme, summary.size) == ("Q4_K_M", summary.path.stat().st_size)


def test_bytes_depend_on_neither_threads_nor_pieces(folder, tmp_path, monkeypatch):
    whole = quantize(folder, tmp_path / "one.gguf", threads=1).path
    monkeypatch.setattr(pieces, "_VALUES_IN_FLIGHT", 60_000)
    assert quantize(folder, tmp_path / "three.gguf", threads=3).path.read_bytes() == whole.read_bytes()


def test_a_gguf_source_gives_the_same_file_as_its_folder(folder, tmp_path):
    direct = quantize(folder, tmp_path / "direct.gguf").path
    unquantized = quantize(folder, tmp_path / "bf16.gguf", "BF16").path
    assert quantize(unquantized, tmp_path / "indirect.gguf").path.read_bytes() == direct.read_bytes()
    assert quantize(direct, tmp_path / "copied.gguf").path.read_bytes() == direct.read_bytes()


@pytest.mark.parametrize("variant", ["deepseek-v3", "gpt-oss", "qwen3.5", "qwen3-next"])
def test_weights_that_a_folder_holds_otherwise_are_rounded_as_their_gguf_forms(tiny, variant, tmp_path, monkeypatch):
    direct = quantize(tiny(variant).folder, tmp_path / "direct.gguf", "Q4_0", threads=1).path
    unquantized = quantize(tiny(variant).folder, tmp_path / "f32.gguf", "F32").path
    monkeypatch.setattr(pieces, "_VALUES_IN_FLIGHT", 50_000)
    assert quantize(unquantized, tmp_path / "indirect.gguf", "Q4_0", threads=3).path.read_bytes() == direct.read_bytes()


def test_descriptive_metadata_is_kept(dense, tmp_path):
    plain = load(quantize(dense, tmp_path / "plain.gguf", "Q8_0").path).checkpoint
    dropped = ("quantize.imatrix.file", "general.quantized_by", "general.uuid")
    added = dict.fromkeys(("general.license", *dropped), gguf.GGUFValue("é", gguf.GGUFValueType.STRING))
    tensors = [PlannedTensor(t.name, t.format, t.shape, lambda t=t: iter([t.read()])) for t in plain.tensors.values()]
    write_gguf(tmp_path / "source.gguf", typed_metadata(plain) | added, tensors, force=False)
    fields = gguf.GGUFReader(quantize(tmp_path / "source.gguf", tmp_path / "out.gguf", "Q4_0").path).fields
    assert fields["general.license"].contents() == "é"
    assert fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_0
    assert fields.keys().isdisjoint(dropped)


def test_every_scheme_and_mix_has_a_file_type_that_llama_cpp_knows(dense):
    table = load(dense).decoder.embed.table
    headers = {name: recipe_metadata({}, name, {}) for name in SCHEMES}
    headers |= {name: recipe_metadata({table: format}, None, {}) for name, format in GGUF_FORMATS.items()}
    for name, header in headers.items():
        assert name in gguf.LlamaFileType(header["general.file_type"].value).name


def test_the_header_has_what_the_specification_requires(folder, tmp_path):
    reader = gguf.GGUFReader(quantize(folder, tmp_path / "out.gguf").path)
    fields, types = reader.fields, gguf.GGUFValueType
    architecture = fields["general.architecture"].contents()
    assert re.fullmatch("[a-z0-9]+", architecture)
    counts = ["context_length", "embedding_length", "block_count", "feed_forward_length", "attention.head_count"]
    for key in ("general.quantization_version", "general.file_type", *(f"{architecture}.{each}" for each in counts)):
        assert fields[key].types == [types.UINT32], key
    assert fields[f"{architecture}.attention.layer_norm_rms_epsilon"].types == [types.FLOAT32]
    assert all(re.fullmatch(r"[a-z0-9_]+(\.[a-z0-9_]+)+", key) for key in fields if not key.startswith("GGUF."))
    for tensor in reader.tensors:
        assert (len(tensor.name) < 64, len(tensor.shape) <= 4, tensor.data_offset % 32) == (True, True, 0)


def test_a_file_is_replaced_only_by_force(dense, tmp_path):
    out = tmp_path / "out.gguf"
    out.write_text("precious")
    with pytest.raises(SkerryError, match="--force"):
        quantize(dense, out)
    assert out.read_text() == "precious"
    assert quantize(dense, out, force=True).path.read_bytes().startswith(b"GGUF")


@pytest.mark.posix
def test_the_source_is_never_replaced(dense, tmp_path):
    folder = shutil.copytree(dense, tmp_path / "model")
    file = quantize(folder, tmp_path / "source.gguf", "BF16").path
    (tmp_path / "soft.gguf").symlink_to(file)
    (tmp_path / "hard.gguf").hardlink_to(file)
    (tmp_path / "weights.gguf").symlink_to(folder / "model.safetensors")
    pairs = [(file, tmp_path / name) for name in ("source.gguf", "soft.gguf", "hard.gguf", "model/../source.gguf")]
    pairs += [(tmp_path / "soft.gguf", file), (folder, tmp_path / "weights.gguf"), (folder, folder / "config.json")]
    for source, out in pairs:
        with pytest.raises(SkerryError, match="model that is being quantized"):
            quantize(source, out, force=True)
    with pytest.raises(SkerryError, match="another format"):
        quantize(folder, folder / "model.safetensors", force=True)


@pytest.mark.parametrize(
    ("name", "value", "scheme", "cause"),
    [
        ("model.layers.1.mlp.up_proj.weight", np.nan, "Q4_K_M", "NaN"),
        ("model.norm.weight", np.inf, "Q4_K_M", "infinite"),
        ("lm_head.weight", np.nan, "BF16", "NaN"),
        ("lm_head.weight", 1e6, "F16", "F16 stores none above"),
    ],
)
def test_bad_values_are_refused_by_tensor_name(dense, tmp_path, name, value, scheme, cause):
    with pytest.raises(SkerryError, match=f"{name}.*{cause}"):
        quantize(copy_with_value(dense, tmp_path / "model", name, value), tmp_path / "out.gguf", scheme)
    assert list(tmp_path.iterdir()) == [tmp_path / "model"]


def test_an_interrupt_leaves_no_file_and_no_thread(dense, tmp_path, monkeypatch):
    encode, started, threads = pieces.Piece.encode, [], set(threading.enumerate())

    def interrupt_the_fifth(piece):
        started.append(piece)
        if len(started) == 5:
            signal.raise_signal(signal.SIGINT)
        return encode(piece)

    monkeypatch.setattr(pieces.Piece, "encode", interrupt_the_fifth)
    with pytest.raises(KeyboardInterrupt):
        quantize(dense, tmp_path / "out.gguf", threads=1)
    assert len(started) < 10
    assert (list(tmp_path.iterdir()), set(threading.enumerate()) - threads) == ([], set())


@pytest.mark.parametrize("scheme", ["Q2_K", "Q4_K_M", "IQ4_XS"])
def test_llama_cpp_runs_the_file(folder, scheme, llama_cpp, tmp_path):
    out = quantize(folder, tmp_path / "out.gguf", scheme).path
    assert_llama_bench_runs(llama_cpp, out)
