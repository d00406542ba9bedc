"""No number in a model's files can make the process allocate or loop beyond what the files' size backs."""

import json
import os
import shutil
import struct
import sys

import pytest
import transformers

from skerry.models import check_config
from skerry.models.registry import ARCHITECTURES
from tests.checkpoints.files import INDEX, key, raw_gguf, raw_safetensors, save_files, sharded_model, tensor
from tests.models.editing import export
from tests.models.running import load
from tests.models.variants import VARIANTS
from tests.processes import FEW_THREADS, python

needs_caps = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on address space")


def run_capped(seconds, action, paths):
    assert "Traceback" not in python("-m", "tests.models.capped", seconds, action, *paths, env=FEW_THREADS).stderr


@needs_caps
def test_every_setting_of_every_architecture_at_its_largest(tiny, tmp_path):
    paths = []
    for architecture in ARCHITECTURES:
        names = (architecture.model_type, *architecture.aliases)
        folder = tiny(next(variant for variant, (name, _) in VARIANTS.items() if name in names)).folder
        paths += [shutil.copytree(folder, tmp_path / names[0]), export(load(folder), tmp_path / f"{names[0]}.gguf")]
    run_capped(240, "stretch", paths)  # the time allows for compiling every kernel


@needs_caps
def test_files_that_ask_for_much_more_than_they_hold(tmp_path):
    def folder(name, files):
        return save_files(tmp_path / name, sharded_model() | files)

    def config(**values):
        return {"config.json": json.dumps({"model_type": "llama", **values}).encode()}

    def gguf(name, content):
        (tmp_path / name).write_bytes(content)
        os.truncate(tmp_path / name, 200 << 20)
        return tmp_path / name

    def header(key_name, element, count):
        architecture = key(b"general.architecture", 8, struct.pack("<Q", 5) + b"llama")
        return raw_gguf([architecture, key(key_name, 9, struct.pack("<IQ", element, count))])

    group = {"weights": {"num_bits": 4, "strategy": "channel"}, "targets": ["re:a{999999999}"]}
    repeating = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    spellings = {f"t{count}": "./" * (count % 120) + ".//" * (count // 120) + "e" for count in range(600)}
    paths = [
        folder("lists", {"config.json": b'{"a": [' + b"[]," * (30 << 20) + b"0]}"}),
        folder("pattern", config(quantization_config=repeating | {"config_groups": {"a": group, "b": group}})),
        folder("name", config(model_type="x" * 10**7)),
        folder("spellings", {INDEX: json.dumps({"weight_map": spellings}).encode(), "e": raw_safetensors({}, b"")}),
        gguf("array.gguf", header(b"llama.expert_count", 0, 120 << 20)),
        gguf("strings.gguf", header(b"tokenizer.ggml.tokens", 8, 2**40)),
        gguf("shape.gguf", raw_gguf(tensors=[tensor(dimensions=(2**31,) * 4)])),
        gguf("m-00001-of-99999.gguf", raw_gguf([key(b"split.count", 4, struct.pack("<I", 99999))])),
    ]
    run_capped(20, "refuse", paths)
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"num_hidden_layers": 126, "hidden_size": 16384, "num_attention_heads": 128}),
        ("deepseek_v3", {"n_routed_experts": 384 * 10, "max_position_embeddings": 262144}),
        ("qwen4_moe", {"num_hidden_layers": 96, "num_experts": 2048, "ple_layer_ids": [2], "eos_token_id": 1}),
    ],
)
def test_the_limits_leave_room_above_the_largest_models(model_type, changes):
    config = transformers.AutoConfig.for_model(model_type).get_text_config().to_dict()
    assert check_config(config | {"layer_types": None} | changes) is None
