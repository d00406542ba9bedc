"""A node's own copy of the model: finding it, checking it, and sending it values that refer to the model."""

import hashlib
import io
import os
import pickle
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ray.cloudpickle import CloudPickler

from skerry.checkpoints import Checkpoint, open_checkpoint
from skerry.disk_cache import source_digest
from skerry.errors import SkerryError
from skerry.formats import FORMATS, GGUF_FORMATS
from skerry.models import Model, build_model, check_config, check_metadata
from skerry.user_files import user_path
from skerry.weights import row_count

_SAMPLED_TENSORS = 1024
_SAMPLED_BYTES = 4 << 20


@dataclass(frozen=True)
class Original:
    """The model as the process that the user started sees it."""

    source: str  # a whole path, or a hub id
    fingerprint: str
    code: str

    @classmethod
    def of(cls, given: str | os.PathLike[str], model: Model) -> "Original":
        is_local = user_path("model", given).exists()
        return cls(
            str(model.checkpoint.path if is_local else given), _fingerprint(model.checkpoint), source_digest(".")
        )

    def open_copy(self) -> Model:
        if source_digest(".") != self.code:
            raise SkerryError(f"Skerry in {Path(__file__).parents[1]} is another version. Install the same everywhere.")
        try:
            model = build_model(open_checkpoint(self.source, check_config, check_metadata))
            fingerprint = _fingerprint(model.checkpoint)
        except SkerryError as error:
            raise SkerryError(f"it cannot read the model, which every node needs at the same path. {error}") from None
        if fingerprint != self.fingerprint:
            raise SkerryError(f"its copy of the model, {model.checkpoint.path}, differs from this one. Copy it again.")
        return model


def _fingerprint(checkpoint: Checkpoint) -> str:
    """Of the settings, the list of tensors, and rows from the middle of many. Reading all would take minutes."""
    plain = (str, int, float, list, dict, np.generic)  # and not a GGUF file's long arrays
    settings = sorted((key, value) for key, value in checkpoint.metadata.items() if isinstance(value, plain))
    tensors = [tensor for _, tensor in sorted(checkpoint.tensors.items())]
    digest = hashlib.sha256(ascii((settings, [(each.name, each.format.name, each.shape) for each in tensors])).encode())
    sampled = [tensor for tensor in tensors[:: len(tensors) // _SAMPLED_TENSORS + 1] if tensor.shape and tensor.nbytes]
    for tensor in sampled:
        rows = row_count(tensor)
        count = min(max(_SAMPLED_BYTES // len(sampled) * rows // tensor.nbytes, 1), rows)
        digest.update(tensor.rows((rows - count) // 2, (rows + count) // 2).data)
    return digest.hexdigest()


def pack(value: object, model: Model) -> bytes:
    """Whatever in it belongs to the model, or is a named format, is to be the node's own after `unpack`."""
    keys, file = {id(thing): key for key, thing in _landmarks(model)}, io.BytesIO()

    class Packer(CloudPickler):
        def persistent_id(self, thing: object) -> Hashable:
            return keys.get(id(thing))

    packer: Callable[[io.BytesIO], pickle.Pickler] = Packer
    packer(file).dump(value)
    return file.getvalue()


def unpack(parcel: bytes, model: Model) -> Any:
    things = dict(_landmarks(model))

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, key: Hashable) -> object:
            return things[key]

    return Unpacker(io.BytesIO(parcel)).load()


def _landmarks(model: Model) -> Iterator[tuple[Hashable, object]]:
    yield from (("model", model), ("decoder", model.decoder))
    yield from ((("format", name), format) for name, format in {**GGUF_FORMATS, **FORMATS}.items())
    for index, weight in enumerate(model.decoder.weights):
        yield ("weight", index), weight
        yield from ((("part", index, place), part) for place, part in enumerate(weight.parts))
