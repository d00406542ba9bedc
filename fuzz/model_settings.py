"""Valid tiny checkpoints with a few settings or tensors changed give a model whose weights read, or a SkerryError.

From the repository's root: python -m fuzz.model_settings MODELS_FOLDER -max_total_time=60
The first run saves every variant of tests/models there, as a folder and as GGUF. The quantized fixtures join them.
"""

import contextlib
import copy
import logging
import math
import sys
from dataclasses import replace
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["skerry.models", "skerry.layouts", "skerry.weights"]):
    from skerry.checkpoints import open_checkpoint
    from skerry.checkpoints.safetensors_header import DTYPES
    from skerry.errors import SkerryError
    from skerry.formats import GGUF_FORMATS, dequantize
    from skerry.models import build_model, check_config
    from skerry.weights import row_count

NUMBERS = [0, 1, 2, 3, 4, 8, 12, 32, 48, 64, 512, -1, 2**31 - 1, 2**64, 10**400, 0.5, 1e-9, 1e-30, 1e9, 1e30, math.nan]
ODD_VALUES = [None, True, False, "", "x", "\ud800", "{expert}", [], {}, [0], [1, 1, 1], [[1]], ["x"], {"a": 1}]


def save_variants(root):
    from tests.models.editing import export
    from tests.models.variants import VARIANTS
    from tests.tiny import save_tiny

    for name, (architecture, config) in VARIANTS.items():
        save_tiny(root / name, architecture, **config)
        export(build_model(open_checkpoint(root / name)), root / f"{name}.gguf")


def places(node):
    """Each container and key in a tree of settings."""
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def change_setting(data, metadata, donor):
    container, key = data.PickValueInList(list(places(metadata)))
    other, other_key = data.PickValueInList(list(places(donor)))
    match data.ConsumeIntInRange(0, 5):
        case 0 | 1:
            container[key] = data.PickValueInList(NUMBERS)
        case 2:
            container[key] = copy.deepcopy(data.PickValueInList(ODD_VALUES))
        case 3 if len(container) > 1:
            del container[key]
        case 4:
            container[key] = copy.deepcopy(other[other_key])
        case 5 if isinstance(container, dict) and isinstance(other_key, str):
            if name := metadata.get("general.architecture"):
                other_key = f"{name}.{other_key.partition('.')[2]}"
            container[other_key] = copy.deepcopy(other.get(other_key, data.PickValueInList(NUMBERS)))


def change_tensor(data, tensors, formats):
    """It stays within its bytes, as the header readers ensure."""
    name, other = (data.PickValueInList(list(tensors)) for _ in range(2))
    old = tensors.pop(name)
    shapes = [old.shape[::-1], (math.prod(old.shape),), (1, *old.shape), old.shape[-1:], (1,), (*old.shape, 1)]
    match data.ConsumeIntInRange(0, 3):
        case 0:
            new = replace(old, shape=data.PickValueInList(shapes))
        case 1:
            new = replace(old, format=data.PickValueInList(formats))
        case 2:
            new = replace(old, offset=tensors.get(other, old).offset)
            old = tensors.get(other, old)
        case _:
            return
    if new.nbytes <= old.nbytes and new.shape[-1] % new.format.block == 0:
        tensors[name] = new


def use(checkpoint, reads_weights):
    model = build_model(checkpoint)
    model.gguf_metadata()
    for weight in model.decoder.weights if reads_weights else ():
        for part in (weight.parts[-1], model.gguf_weight(weight).parts[0]):
            last = row_count(part)
            assert dequantize(part.format, part.rows(last - 1, last)).shape == (1, weight.shape[-1])


def main(root, *flags):
    if not Path(root).exists():
        save_variants(Path(root))
    seeds = [open_checkpoint(path) for folder in (root, "tests/layouts/fixtures") for path in Path(folder).iterdir()]
    logging.disable()
    np.seterr(all="ignore")

    def try_changes(raw):
        data = atheris.FuzzedDataProvider(raw)
        seed = data.PickValueInList(seeds)
        metadata, tensors = copy.deepcopy(seed.metadata), dict(seed.tensors)
        for _ in range(data.ConsumeIntInRange(1, 3)):
            if data.ConsumeIntInRange(0, 3):
                change_setting(data, metadata, data.PickValueInList([s for s in seeds if s.kind == seed.kind]).metadata)
            else:
                change_tensor(data, tensors, list((GGUF_FORMATS if seed.kind == "gguf" else DTYPES).values()))
        if seed.kind != "gguf":
            with contextlib.suppress(SkerryError):
                check_config(metadata)
        with contextlib.suppress(SkerryError):
            changed = replace(seed, metadata=metadata, tensors=tensors)
            use(changed, tensors != seed.tensors or "quantization_config" in metadata)

    atheris.Setup([sys.argv[0], "-timeout=10", "-max_len=48", "-len_control=0", *flags], try_changes)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
