"""A GGUF file, or all the shards of a split one, as a checkpoint."""

from pathlib import Path

from skerry.checkpoints.checkpoint import Checkpoint, StoredTensor
from skerry.checkpoints.gguf_header import Header, read_header
from skerry.checkpoints.gguf_names import shard_names
from skerry.checkpoints.reading import add_shard, damaged, without_empty
from skerry.errors import SkerryError

SPLIT_KEYS = _NUMBER, _COUNT, _TENSORS = "split.no", "split.count", "split.tensors.count"


def _integer(path: Path, header: Header, key: str) -> int:
    value = header.metadata.get(key, 0)
    if not isinstance(value, int):
        raise damaged(path, f"{key} is not an integer")
    return value


def open_gguf(path: Path) -> Checkpoint:
    """`path` may be any shard of a split model."""
    header = read_header(path)
    count = _integer(path, header, _COUNT)
    if count <= 1:  # llama.cpp leaves 0 in a file that it has merged
        return Checkpoint("gguf", path, header.metadata, without_empty({each.name: each for each in header.tensors}))

    shards = [path.with_name(name) for name in shard_names(path.name)]
    if len(shards) != count:
        raise SkerryError(
            f"{path} is one of {count} shards. Keep them in one folder, named as in NAME-00001-of-{count:05}.gguf."
        )
    if missing := [shard for shard in shards if not shard.exists()]:
        raise SkerryError(
            f"{missing[0]} is missing ({len(missing)} of the model's {count} shards absent). "
            "Download every shard into that folder."
        )
    headers = [header if shard == path else read_header(shard) for shard in shards]
    tensors: dict[str, StoredTensor] = {}
    for number, (shard, part) in enumerate(zip(shards, headers, strict=True)):
        if (_integer(shard, part, _NUMBER), _integer(shard, part, _COUNT)) != (number, count):
            raise damaged(shard, f"its header does not say that it is shard {number + 1} of {count}")
        add_shard(tensors, part.tensors)
    if (expected := _integer(shards[0], headers[0], _TENSORS)) != len(tensors):
        raise damaged(shards[0], f"its shards hold {len(tensors)} tensors instead of {expected}")
    return Checkpoint("gguf", shards[0], headers[0].metadata, without_empty(tensors))
