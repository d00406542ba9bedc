"""Any bytes as an importance matrix or as kept statistics give arrays or a SkerryError.

From the repository's root: python -m fuzz.calibration_files CORPUS_FOLDER -max_total_time=60
"""

import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["skerry.quantization.calibration", "skerry.checkpoints"]):
    from skerry import SkerryError
    from skerry.quantization.calibration.archives import is_intact, write_archive
    from skerry.quantization.calibration.importance_matrix import read_importance
    from tests.quantization.importance_files import ENTRIES, WEIGHTS, legacy_bytes, write_gguf


def main(corpus, *flags):
    Path(corpus).mkdir(exist_ok=True)
    write_gguf(Path(corpus, "gguf"), ENTRIES)
    Path(corpus, "dat").write_bytes(legacy_bytes(4, [4, 8, 0, 0, 20, 8]))
    write_archive(Path(corpus, "archive"), [("a", np.arange(4.0))])
    warnings.simplefilter("error", RuntimeWarning)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "file")

        def try_bytes(data):
            path.write_bytes(data)
            is_intact(path)
            with suppress(SkerryError):
                for weight, means in (read_importance(path, WEIGHTS) or {}).items():
                    assert means.shape == (*weight.shape[:-2], weight.shape[-1])
                    assert (np.isfinite(means) & (means >= 0)).all()

        atheris.Setup([sys.argv[0], corpus, "-timeout=5", *flags], try_bytes)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
