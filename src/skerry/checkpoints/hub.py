"""Which of a hub repository's files a model needs, and whether they are already on disk."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from skerry.checkpoints import hub_client
from skerry.checkpoints.folder import holds_safetensors, not_a_model, read_config, weight_files
from skerry.checkpoints.gguf_header import fetch_metadata
from skerry.checkpoints.gguf_names import choose_model, gguf_models, shard_names
from skerry.checkpoints.hub_address import Address
from skerry.checkpoints.hub_cache import HubCache, Snapshots
from skerry.errors import SkerryError

ConfigCheck = Callable[[Mapping[str, Any]], None]
MetadataCheck = Callable[[Mapping[str, Any], str], None]  # a GGUF file's metadata, and its name for messages

_TEXT_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
_OLDER_VOCABULARIES = ("tokenizer.model", "vocab.json", "merges.txt", "tiktoken.model")
_BESIDE_A_MODEL = (
    *_TEXT_FILES,
    *_OLDER_VOCABULARIES,
    "additional_chat_templates/*.jinja",
    *("*processor_config.json", "configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py"),
    *("licen[cs]e*", "notice*", "copying*", "use_policy*"),
)
CARD = "README.md"


def is_companion(name: str) -> bool:
    """Whether a file belongs with any copy of a model: a tokenizer, a template, a licence and so on."""
    return any(fnmatch(name.lower(), each) and name.count("/") == each.count("/") for each in _BESIDE_A_MODEL)


def fetch_companions(repository: str, snapshot: Path) -> None:
    """The model card, and the companions that running a downloaded model did without."""
    commit = snapshot.name
    wanted = (name for name in HubCache(repository).listing(commit) or () if name == CARD or is_companion(name))
    if missing := sorted(name for name in wanted if not (snapshot / name).exists()):
        hub_client.list_files(Address(repository), briefly=True)  # offline, a download would retry at length
        for name in missing:
            hub_client.download(repository, commit, name)


def _text_files(files: Collection[str]) -> list[str]:
    wanted = _TEXT_FILES if "tokenizer.json" in files else _TEXT_FILES + _OLDER_VOCABULARIES
    return sorted(name for name in files if name in wanted or fnmatch(name, "additional_chat_templates/*.jinja"))


def _gather(
    address: Address,
    files: Collection[str],
    fetch: Callable[[str], Path],
    check_config: ConfigCheck | None = None,
    check_shards: Callable[[list[str]], None] | None = None,
) -> str:
    """Fetch each file that the model needs, the weights last. Returns the path to open, within the snapshot."""

    def present(names: Collection[str]) -> list[str]:
        if missing := [name for name in names if name not in files]:
            raise SkerryError(f"{address} lacks its shard {missing[0]}. Use another upload of the model.")
        return list(names)

    models = gguf_models(files)
    if address.tag or (models and not holds_safetensors(files)):
        shards = present(shard_names(choose_model(str(address), models, address.tag)))
        if check_shards:
            check_shards(shards)
        for name in shards:
            fetch(name)
        return shards[0]
    if not holds_safetensors(files):
        raise not_a_model(address, files)
    config = read_config(files, fetch)
    if check_config:
        check_config(config)
    for name in (*_text_files(files), *present(weight_files(address, files, fetch))):
        fetch(name)
    return "."


def _on_disk(address: Address, snapshots: Snapshots) -> Path | None:
    """The model in the first snapshot that has all it needs. Files enter a snapshot only once they are whole."""

    def find(snapshot: Path, name: str) -> Path:
        (snapshot / name).stat()
        return snapshot / name

    for snapshot, files in snapshots.items():
        with suppress(OSError, SkerryError):  # the hub may know better; if not, the error comes again
            return snapshot / _gather(address, files, partial(find, snapshot))
    return None


def _check_headers(repository: str, commit: str, check_metadata: MetadataCheck | None, shards: list[str]) -> None:
    """Refuses an unsupported architecture or tensor type before any shard is downloaded."""
    for name in shards:
        origin = f"{repository}/{name}"
        metadata = fetch_metadata(origin, partial(hub_client.read_range, repository, commit, name))
        if check_metadata and name == shards[0]:
            check_metadata(metadata, origin)


def fetch_model(address: Address, check_config: ConfigCheck | None, check_metadata: MetadataCheck | None) -> Path:
    """The model's folder or GGUF file in the hub's cache. The network is used only if something may be missing."""
    repository, revision = address.repository, address.revision
    cache = HubCache(repository)
    if found := _on_disk(address, cache.current(revision)):
        return found
    last_resort = _on_disk(address, cache.last_resort(revision))
    try:
        commit, files = hub_client.list_files(address, briefly=last_resort is not None)
    except SkerryError:
        if last_resort:
            return last_resort
        for known in cache.current(revision).values():
            if address.tag and holds_safetensors(known):
                choose_model(repository, gguf_models(known), address.tag)  # which may have a better reason
        raise
    download = partial(hub_client.download, repository, commit)
    check_shards = partial(_check_headers, repository, commit, check_metadata)
    entry = _gather(address, set(files), download, check_config, check_shards)
    cache.record(revision, commit, files)
    return cache.snapshot(commit) / entry
