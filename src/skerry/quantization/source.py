"""Where a model came from: the files that it is read from, and what to call it."""

import re
from pathlib import Path

from skerry.checkpoints.checkpoint import Checkpoint
from skerry.checkpoints.folder import CONFIG
from skerry.checkpoints.hub import CARD, is_companion
from skerry.errors import SkerryError
from skerry.user_files import readable

_TEXT_SUFFIXES = (".json", ".jinja", ".txt", ".model")  # configuration, tokenizer and chat templates
_TEMPLATES = "additional_chat_templates"
_HUB_BLOB = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")  # a download is named by its digest
_HUB_SNAPSHOT = re.compile(
    r"(?P<repository>.*/models--(?P<owner>[^/]*?)--(?P<name>[^/]+))/snapshots/[^/]+(?P<inside>.*)"
)


def source_files(checkpoint: Checkpoint) -> list[Path]:
    """Every file that can affect the quantized model."""
    files = {tensor.path for tensor in checkpoint.tensors.values()}
    if checkpoint.kind == "gguf":
        return sorted(files | {checkpoint.path})
    return sorted(files | {path for path in _files_beside(checkpoint) if path.suffix in _TEXT_SUFFIXES})


def companions(checkpoint: Checkpoint) -> dict[str, Path]:
    """What a copy of a Hugging Face folder takes with it, by its name in the folder."""
    beside = {path.relative_to(checkpoint.path).as_posix(): path for path in _files_beside(checkpoint)}
    return {name: path for name, path in beside.items() if is_companion(name)}


def model_files(checkpoint: Checkpoint) -> list[Path]:
    """All that belongs to the model. No output may replace any."""
    return [*source_files(checkpoint), *_quoted_files(checkpoint)]


def check_links(checkpoint: Checkpoint) -> None:
    """Outputs copy a model's licence, templates and the like, and a clone can link those names to any private file."""
    own = {checkpoint.path / CONFIG, *(tensor.path for tensor in checkpoint.tensors.values())}
    homes = {checkpoint.path.resolve(), *(path.resolve().parent for path in own)}
    homes |= {home / _TEMPLATES for home in homes}
    for path in _quoted_files(checkpoint):
        target = path.resolve()
        is_borrowed = target.name == path.name and target.with_name(CONFIG).is_file()  # as from a base model
        if not (target.parent in homes or is_borrowed or _HUB_BLOB.fullmatch(target.name)):
            raise SkerryError(
                f"{path} is a link to {target}, which is outside the model and could end up in the output. "
                "Remove the link, or if that file does belong to the model, copy it into the folder."
            )


def _quoted_files(checkpoint: Checkpoint) -> list[Path]:
    """Those whose text an output may hold."""
    cards = [path for path in _files_beside(checkpoint) if path.name.lower() == CARD.lower()]
    return [*companions(checkpoint).values(), *cards]


def _files_beside(checkpoint: Checkpoint) -> list[Path]:
    if checkpoint.kind == "gguf":
        return []
    paths = (*checkpoint.path.iterdir(), *checkpoint.path.glob(f"{_TEMPLATES}/*"))
    return sorted(filter(Path.is_file, paths))


def source_name(checkpoint: Checkpoint) -> str:
    if checkpoint.kind == "gguf":
        return readable(checkpoint.path.stem)
    snapshot = _HUB_SNAPSHOT.fullmatch(_location(checkpoint).as_posix())
    return readable(snapshot["name"] if snapshot else _location(checkpoint).name)


def source_repository(checkpoint: Checkpoint) -> str | None:
    """Its id on the hub, if it was downloaded from there."""
    snapshot = _HUB_SNAPSHOT.fullmatch(_location(checkpoint).as_posix())
    return readable(f"{snapshot['owner']}/{snapshot['name']}") if snapshot else None


def source_origin(checkpoint: Checkpoint) -> str:
    """The same for every version of one model: its path, less the revision if it is a download from the hub."""
    location = _location(checkpoint).as_posix()
    snapshot = _HUB_SNAPSHOT.fullmatch(location)
    return snapshot["repository"] + snapshot["inside"] if snapshot else location


def _location(checkpoint: Checkpoint) -> Path:
    path = checkpoint.path  # a downloaded file is a link to a blob that is named by its contents
    return path.parent.resolve() / path.name if checkpoint.kind == "gguf" else path.resolve()
