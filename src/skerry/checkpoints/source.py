"""From what a user writes for MODEL to a checkpoint."""

import os
from pathlib import Path

from skerry.checkpoints.checkpoint import Checkpoint
from skerry.checkpoints.folder import CONFIG, holds_safetensors, not_a_model, open_huggingface
from skerry.checkpoints.gguf_names import gguf_models
from skerry.checkpoints.gguf_reader import open_gguf
from skerry.checkpoints.hub import ConfigCheck, MetadataCheck, fetch_model
from skerry.checkpoints.hub_address import Address, id_address, link_address
from skerry.errors import SkerryError
from skerry.user_files import user_path

_FILE_SUFFIXES = (".gguf", ".safetensors", ".json", ".bin", ".pt", ".pth")


def _open_folder(folder: Path) -> Checkpoint:
    files = {entry.name for entry in folder.iterdir()}
    if holds_safetensors(files):
        return open_huggingface(folder, files)
    models = gguf_models(files)
    if len(models) > 1:
        raise SkerryError(f"{folder} holds several GGUF models. Give the path of one: {', '.join(models)}.")
    if not models:
        raise not_a_model(folder, files)
    return open_gguf(folder / models[0])


def _open_local(path: Path) -> Checkpoint:
    if path.is_dir():
        return _open_folder(path)
    if path.suffix == ".safetensors" or path.name == CONFIG:
        raise SkerryError(f"{path} is one part of a Hugging Face model. Give its folder instead: {path.parent}")
    return open_gguf(path)


def _hub_address(source: str | os.PathLike[str]) -> Address:
    """Of a source that is not on disk. What looks more like a mistyped path is not sent to the hub."""
    remedy = "MODEL is a GGUF file, a Hugging Face folder, or a hub id such as org/name or org/name-GGUF:Q4_K_M."
    if isinstance(source, str):
        if address := link_address(source):
            return address
        address = id_address(source)
        if address and (address.tag or not address.repository.lower().endswith(_FILE_SUFFIXES)):
            if not Path(address.repository).parent.is_dir():
                return address
            remedy = f"Check the path, or write hf://{source} if you mean a model on the hub."
    raise SkerryError(f"No such file or folder: {os.fspath(source)}. {remedy}")


def open_checkpoint(
    source: str | os.PathLike[str], check_config: ConfigCheck | None = None, check_metadata: MetadataCheck | None = None
) -> Checkpoint:
    """Read the headers of a GGUF file, a folder, a hub id (`org/name`) or a GGUF on the hub (`org/name-GGUF:Q4_K_M`).

    Before a hub model's weights are downloaded, `check_config` may refuse its config.json, or `check_metadata` its GGUF
    metadata.
    """
    if source == "":
        raise SkerryError(f"Expected a model's path or hub id, not {source!r}.")
    path = user_path("model", source)
    try:
        if not path.exists():
            path = fetch_model(_hub_address(source), check_config, check_metadata)
        # Tensors are read later, perhaps from another working folder. Links stay, since shards are found by name.
        return _open_local(path.absolute())
    except OSError as error:
        raise SkerryError(f"Cannot read {error.filename or source}: {error.strerror}.") from None
