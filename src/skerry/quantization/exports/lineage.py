"""A model's licence and what it was made from, as its model card or its GGUF header says."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from skerry.checkpoints.checkpoint import Checkpoint
from skerry.quantization.source import source_repository
from skerry.user_files import readable

HUB = "https://huggingface.co/"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(\n|$)", re.DOTALL)
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_MOST_CHARACTERS = 1 << 18  # of a card's front matter


@dataclass(frozen=True)
class Lineage:
    repository: str | None  # the model's own id on the hub
    base_models: tuple[str, ...]  # those of the models that it was made from
    license: str | None
    license_name: str | None
    license_link: str | None


def read_lineage(checkpoint: Checkpoint) -> Lineage:
    if checkpoint.kind == "gguf":
        header = checkpoint.metadata
        urls = [url for key, url in header.items() if re.fullmatch(r"general\.base_model\.\d+\.repo_url", key)]
        bases = [url.removeprefix(HUB) for url in _texts(urls)]
        terms = [header.get(f"general.license{ending}") for ending in ("", ".name", ".link")]
    else:
        card = _front_matter(checkpoint.path)
        bases = _texts(card.get("base_model"))
        terms = [card.get(f"license{ending}") for ending in ("", "_name", "_link")]
    repositories = tuple(filter(_REPOSITORY.fullmatch, bases))
    return Lineage(source_repository(checkpoint), repositories, *(",".join(_texts(term)) or None for term in terms))


def _texts(value: object) -> list[str]:
    items = value[:64] if isinstance(value, list) else [value]
    return [readable(item.strip()) for item in items if isinstance(item, str)]


def _front_matter(folder: Path) -> dict[object, object]:
    """Empty if there is none that can be read: a card is no part of the model."""
    cards = sorted(path for path in folder.iterdir() if path.name.lower() == "readme.md" and path.is_file())
    with suppress(OSError, yaml.YAMLError, RecursionError):
        for card in cards:
            with card.open(encoding="utf-8-sig", errors="replace") as file:
                found = _FRONT_MATTER.match(file.read(_MOST_CHARACTERS))
            if found and isinstance(fields := yaml.load(found[1], yaml.BaseLoader), dict):  # which makes only strings
                return fields
    return {}
