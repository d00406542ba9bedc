"""A Hugging Face folder as a checkpoint. The hub's downloader picks its files by the same functions."""

from collections.abc import Callable, Collection
from pathlib import Path, PureWindowsPath
from typing import Any

from skerry.checkpoints.checkpoint import Checkpoint, StoredTensor
from skerry.checkpoints.reading import add_shard, damaged, printable, read_json, without_empty
from skerry.checkpoints.safetensors_header import read_tensors
from skerry.errors import SkerryError

CONFIG = "config.json"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
QUANTIZATION_FILES = (
    ("quantize_config.json", "gptq"),
    ("quant_config.json", "awq"),
    ("hf_quant_config.json", "modelopt"),  # so that it is refused before its weights are downloaded
)
_MAX_NESTING = 32
_LONGEST_NAME = 255


def _loose_safetensors(files: Collection[str]) -> list[str]:
    return sorted(name for name in files if name.endswith(".safetensors") and "/" not in name and name[0] != ".")


def holds_safetensors(files: Collection[str]) -> bool:
    return CONFIG in files and (INDEX in files or bool(_loose_safetensors(files)))


def not_a_model(place: object, files: Collection[str]) -> SkerryError:
    """Why a folder or repository that has neither kind of checkpoint cannot be opened."""
    if "adapter_config.json" in files:
        return SkerryError(f"{place} holds an adapter, not a whole model. Merge it into its base model first.")
    if INDEX in files or _loose_safetensors(files):
        return SkerryError(f"{place} has safetensors weights but no {CONFIG}. Put the model's {CONFIG} beside them.")
    if any(name.endswith((".bin", ".pt", ".pth")) and name != "training_args.bin" for name in files):
        return SkerryError(
            f"{place} has only pickled PyTorch weights (.bin), which can run code when read. "
            "Convert them to safetensors, or use a GGUF file."
        )
    return SkerryError(
        f"{place} holds no model weights. Expected {CONFIG} with {SINGLE} or its shards, or a GGUF file."
    )


def read_config(files: Collection[str], locate: Callable[[str], Path]) -> dict[str, Any]:
    """config.json, with a quantization_config even where the quantizer left that in a file of its own."""
    path = locate(CONFIG)
    config = read_json(path)
    for name, method in QUANTIZATION_FILES:
        if name in files and not config.get("quantization_config"):
            config["quantization_config"] = {"quant_method": method} | read_json(locate(name))
    _check_nesting(path, config)
    return config


def _check_nesting(path: Path, config: dict[str, Any]) -> None:
    """The parser goes deeper than the code that later copies or prints a value."""
    level: list[Any] = [config]
    for _ in range(_MAX_NESTING):
        members = (member for node in level for member in (node.values() if isinstance(node, dict) else node))
        level = [member for member in members if isinstance(member, dict | list)]
    if level:
        raise damaged(path, f"its JSON is nested more than {_MAX_NESTING} deep")


def _read_index(path: Path) -> dict[str, str]:
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not shards or not all(isinstance(name, str) for name in shards.values()):
        raise damaged(path, "it has no weight_map from tensor names to file names")
    for name in set(shards.values()):
        if len(name) > _LONGEST_NAME:
            raise damaged(path, f"a shard's name is longer than {_LONGEST_NAME} characters")
        # The name is judged, not its target: hub snapshots are links. Windows' rules catch both kinds of slash.
        written = PureWindowsPath(name)
        if written.anchor or ".." in written.parts or not name.isprintable():
            raise SkerryError(
                f"{path} names the shard {printable(repr(name))}, which is outside its folder. It is not safe to open."
            )
    return shards


def weight_files(place: object, files: Collection[str], locate: Callable[[str], Path]) -> dict[str, list[str]]:
    """The safetensors files that make up the model, each with the tensors that the index expects in it."""
    if SINGLE in files:  # transformers, too, prefers this to an index
        return {SINGLE: []}
    if INDEX in files:
        expected: dict[str, list[str]] = {}
        for tensor, shard in _read_index(locate(INDEX)).items():
            expected.setdefault(shard, []).append(tensor)
        return dict(sorted(expected.items()))
    loose = _loose_safetensors(files)
    if len(loose) > 1 or "-of-" in loose[0]:
        raise SkerryError(f"{place} has safetensors shards but no {INDEX}. Put the model's index beside them.")
    return {loose[0]: []}


def open_huggingface(folder: Path, files: Collection[str]) -> Checkpoint:
    """`files` are the names in the folder, and satisfy `holds_safetensors`."""
    config = read_config(files, folder.joinpath)
    shards = weight_files(folder, files, folder.joinpath)
    named = config.get("transformers_weights")  # transformers would read this file in place of the usual ones
    if named not in (None, *shards) and (named != INDEX or SINGLE in shards):
        raise SkerryError(
            f"{folder / CONFIG} gives {printable(repr(named))} as transformers_weights, but the folder has other "
            f"weights. Keep only one set, as {SINGLE} or with {INDEX}, and remove that key."
        )
    tensors: dict[str, StoredTensor] = {}
    for name in shards:
        if not (folder / name).exists():
            raise SkerryError(f"{folder / name} is missing. Download all of the model's weights into that folder.")
        # With a tensor in each, no file can be read again and again under other spellings of its name.
        if not (found := read_tensors(folder / name)):
            raise damaged(folder / name, "it holds no tensors")
        add_shard(tensors, found)
    for name, expected in shards.items():
        if absent := [tensor for tensor in expected if tensor not in tensors]:
            raise damaged(folder / name, f"it lacks tensor {absent[0]!r}, which {INDEX} places in it")
    return Checkpoint("huggingface", folder, config, without_empty(tensors))
