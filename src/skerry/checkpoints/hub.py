"""Which of a hub repository's files a model needs, and whether they are already on disk."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from skerry.checkpoints import hub_client
from skerry.checkpoints.folder import holds_safetensors, not_a_model, read_config, weight_files
from skerry.checkpoints.gguf_names import choose_model, gguf_models, shard_names
from skerry.checkpoints.hub_cache import HubCache
from skerry.errors import SkerryError

ConfigCheck = Callable[[Mapping[str, Any]], None]

_TEXT_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
_OLDER_VOCABULARIES = ("tokenizer.model", "vocab.json", "merges.txt")


def _text_files(files: Collection[str]) -> list[str]:
    wanted = _TEXT_FILES if "tokenizer.json" in files else _TEXT_FILES + _OLDER_VOCABULARIES
    return sorted(name for name in files if name in wanted or fnmatch(name, "additional_chat_templates/*.jinja"))


def _gather(
    repository: str,
    tag: str | None,
    files: Collection[str],
    fetch: Callable[[str], Path],
    check_config: ConfigCheck | None = None,
) -> str:
    """Fetch each file that the model needs, the weights last. Returns the path to open, within the snapshot."""

    def fetch_weights(names: Collection[str]) -> None:
        if missing := [name for name in names if name not in files]:
            raise SkerryError(f"{repository} lacks its shard {missing[0]}. Use another upload of the model.")
        for name in names:
            fetch(name)

    models = gguf_models(files)
    if tag or (models and not holds_safetensors(files)):
        first = choose_model(repository, models, tag)
        fetch_weights(shard_names(first))
        return first
    if not holds_safetensors(files):
        raise not_a_model(repository, files)
    config = read_config(files, fetch)
    if check_config:
        check_config(config)
    for name in _text_files(files):
        fetch(name)
    fetch_weights(weight_files(repository, files, fetch))
    return "."


def _on_disk(repository: str, tag: str | None, snapshots: Mapping[Path, Collection[str]]) -> Path | None:
    """The model in the first snapshot that has all it needs. Files enter a snapshot only once they are whole."""

    def find(snapshot: Path, name: str) -> Path:
        (snapshot / name).stat()
        return snapshot / name

    for snapshot, files in snapshots.items():
        with suppress(FileNotFoundError, SkerryError):  # the hub may know better; if not, the error comes again
            return snapshot / _gather(repository, tag, files, partial(find, snapshot))
    return None


def fetch_model(repository: str, tag: str | None, check_config: ConfigCheck | None) -> Path:
    """The model's folder or GGUF file in the hub's cache. The network is used only if something may be missing."""
    cache = HubCache(repository)
    if found := _on_disk(repository, tag, cache.listed_snapshots()):
        return found
    try:
        commit, files = hub_client.list_files(repository)
    except SkerryError:
        if found := _on_disk(repository, tag, cache.unlisted_snapshot()):
            return found
        raise
    entry = _gather(repository, tag, set(files), partial(hub_client.download, repository, commit), check_config)
    cache.record(commit, files)
    return cache.snapshot(commit) / entry
