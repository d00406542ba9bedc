"""llama.cpp's own tools. Each function takes the `llama_cpp` fixture."""

import re
import struct

import numpy as np

from tests.processes import ROOT, python, run

# One process for all, because the converter is slow to start. Tiny models have no tokenizer for it to write.
CONVERT = """
import json, sys
from pathlib import Path
source, out, *jobs = sys.argv[1:]
sys.path.insert(0, source)
import convert_hf_to_gguf
from conversion import get_model_class
for index, job in enumerate(jobs):
    folder, *flags = job.splitlines()
    with open(f"{folder}/config.json") as config:
        converter = get_model_class(json.load(config)["architectures"][0])
    converter.set_vocab = converter._set_vocab_none
    sys.argv[1:] = [folder, "--outtype", "f32", "--outfile", f"{out}/{index}.gguf", *flags]
    sys.argv += ["--no-mtp"] if getattr(converter, "supports_mtp_export", False) else []
    convert_hf_to_gguf.main()
"""


def convert(llama_cpp, folders, out):
    """A folder may be followed by the converter's flags, a line each."""
    python("-B", "-c", CONVERT, llama_cpp / "src", out, *folders)


def llama_quantize_types(llama_cpp, path, scheme):
    options = ["--dry-run"]
    if scheme == "IQ3_XXS":  # which cannot be written without an importance matrix, and is planned otherwise with one
        path.with_suffix(".dat").write_bytes(struct.pack("<ii1siif", 1, 1, b"x", 1, 1, 1.0))
        options += ["--imatrix", path.with_suffix(".dat")]
    log = run(llama_cpp / "bin/llama-quantize", *options, path, scheme).stderr
    lines = re.findall(r"\] (\S+) +- \[.*?\], type = +(\w+), size = [^(\n]*(?:\((\w+)\))?", log)
    return {name: (new or old).upper() for name, old, new in lines}


def llama_cpp_logits(llama_cpp, path, tokens):
    """In a process of its own, because llama.cpp aborts on a bad file."""
    done = python("-S", ROOT / "tests/models/llama_cpp_logits.py", llama_cpp / "bin", path, *tokens, encoding=None)
    return np.frombuffer(done.stdout, np.float32).reshape(len(tokens), -1)


def assert_llama_bench_runs(llama_cpp, path):
    assert "tg2" in run(llama_cpp / "bin/llama-bench", "-m", path, "-p", 8, "-n", 2, "-r", 1, "-t", 1).stdout
