"""Any bytes as a GGUF or safetensors file give a checkpoint that reads in full, or a SkerryError.

From the repository's root: python -m fuzz.checkpoint_headers gguf|safetensors CORPUS_FOLDER -max_total_time=60
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["skerry.checkpoints"]):
    from tests.checkpoints import files
    from tests.checkpoints.test_mutations import opens


def gguf_seeds(folder):
    files.save_gguf(folder / "seed", alignment=16)
    small = files.raw_gguf([files.key(b"split.count", 2, bytes(2))], [files.tensor(), files.tensor(b"v", offset=32)])
    return [(folder / "seed").read_bytes(), small]


def main(kind, corpus, *flags):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if kind == "gguf":
            seeds, source = gguf_seeds(folder), folder / "m-00001-of-00002.gguf"
        else:
            seeds, source = [files.sharded_model()[name] for name in files.SHARDS.values()], folder
            (folder / "config.json").write_text("{}")
        files.save_files(Path(corpus), {f"seed-{number}": seed for number, seed in enumerate(seeds)})

        def try_bytes(data):
            (folder / "model.safetensors" if source is folder else source).write_bytes(data)
            opens(source)

        atheris.Setup([sys.argv[0], corpus, "-timeout=5", *flags], try_bytes)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
