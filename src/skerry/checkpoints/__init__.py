"""Files: GGUF, safetensors and the hub. Reads are lazy and writes are atomic."""

from skerry.checkpoints.checkpoint import Checkpoint, StoredTensor
from skerry.checkpoints.reading import read_json
from skerry.checkpoints.source import open_checkpoint

__all__ = ["Checkpoint", "StoredTensor", "open_checkpoint", "read_json"]
