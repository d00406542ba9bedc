"""What the names of GGUF files say: which are shards of one model, and which quantization each holds."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from skerry.errors import SkerryError

_SHARD = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})(\.gguf)", re.IGNORECASE)
_QUANTIZATION = re.compile(r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d\w*|BF16|FP?16|FP?32|MXFP4\w*)(?![a-z0-9])", re.IGNORECASE)
# NAME-imatrix.gguf is an importance matrix, but NAME-Q4_K_M-imatrix.gguf is a model that was made with one.
_NOT_A_MODEL = re.compile(
    r"^\.|mmproj|^(mtp|eagle3|dflash|dspark)-|^imatrix|^(?!.*(?<![a-z0-9])[IT]?Q\d).*imatrix\.gguf$", re.IGNORECASE
)


def shard_names(name: str) -> list[str]:
    """The names of all the shards of a split model, given any one. Other names stand alone."""
    match = _SHARD.fullmatch(name)
    if not match or not int(match[2]):
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def split_names(name: str, count: int) -> list[str]:
    """What llama.cpp calls the files of the model `name` when it is split in `count`."""
    return [name] if count == 1 else shard_names(f"{_stem(name)}-00001-of-{count:05}.gguf")


def is_shard_of(shard: str, name: str) -> bool:
    match = _SHARD.fullmatch(shard)
    return bool(match and match[1] == _stem(name))


def _stem(name: str) -> str:
    return re.sub(r"\.gguf$", "", name, flags=re.IGNORECASE)


def _first_shard(name: str) -> str:
    match = _SHARD.fullmatch(name)
    return f"{match[1]}-00001-of-{match[2]}{match[3]}" if match and int(match[2]) else name


def gguf_models(files: Iterable[str]) -> list[str]:
    """The first shard of each model among these files, without projectors, draft heads and importance matrices."""
    names = [name for name in files if name.lower().endswith(".gguf")]
    return sorted({_first_shard(name) for name in names if not _NOT_A_MODEL.search(PurePosixPath(name).name)})


def _label(name: str) -> str:
    found = _QUANTIZATION.findall(name)
    return found[-1].upper() if found else name


def _matches(models: list[str], tag: str) -> list[str]:
    """The models with this file name, else with this quantization, else with this as a whole part of their name."""
    part = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", re.IGNORECASE)
    return (
        [name for name in models if tag.lower() in (name.lower(), PurePosixPath(name).name.lower())]
        or [name for name in models if _label(name) == tag.upper()]
        or [name for name in models if part.search(name)]
    )


def choose_model(repository: str, models: list[str], tag: str | None) -> str:
    """The one of a repository's GGUF models that the tag in `repository:tag` names."""
    if not models:
        raise SkerryError(f"{repository} has no GGUF files. Drop ':{tag}', and use --scheme to quantize it.")
    matches = _matches(models, tag) if tag else []
    if len(matches) == 1:
        return matches[0]
    tags = [_label(name) if _matches(models, _label(name)) == [name] else name for name in matches or models]
    if matches:
        cause = f"has several GGUF files that match {tag}"
    else:
        cause = f"has no GGUF file that matches {tag}" if tag else "holds GGUF files"
    raise SkerryError(f"{repository} {cause}. Choose one, as in {repository}:{tags[0]}. Available: {', '.join(tags)}.")
