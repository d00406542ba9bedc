"""How a user names a model on the hub: by its id, or by a link to it."""

import re
from dataclasses import dataclass

from skerry.errors import SkerryError

MAIN = "main"
_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[^:]+))?(?::(?P<tag>.+))?", re.ASCII)
_LINK = re.compile(r"(?P<link>(?:hf://|https?://|(?:huggingface|hf)\.co/).*?)(?::(?P<tag>[^/]+))?", re.IGNORECASE)
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")  # it becomes a path in the cache


@dataclass(frozen=True)
class Address:
    repository: str
    revision: str = MAIN  # a branch, a tag or a commit
    tag: str | None = None  # picks one of its GGUF files

    def __post_init__(self) -> None:
        if not _REVISION.fullmatch(self.revision):
            raise SkerryError(f"{self.revision!r} is not the name of a branch, a tag or a commit. Check the spelling.")

    def __str__(self) -> str:
        return self.repository if self.revision == MAIN else f"{self.repository}@{self.revision}"


def id_address(text: str) -> Address | None:
    """`org/name`, and then perhaps `@revision` and `:tag`. A relative path can look the same."""
    found = _ID.fullmatch(text)
    return Address(found["repository"], found["revision"] or MAIN, found["tag"]) if found else None


def link_address(text: str) -> Address | None:
    """An hf:// address, or a link to a model's page or to one of its GGUF files."""
    if not (found := _LINK.fullmatch(text)):
        return None
    from huggingface_hub import constants, parse_hf_uri

    try:
        uri = parse_hf_uri(found["link"].rstrip("/"), constants.ENDPOINT)
    except ValueError:
        uri = None
    if uri is None or uri.type != "model":
        raise SkerryError(
            f"{text} is not a link to a model on the hub. Give a hub id, or download it and give its path."
        )
    return Address(uri.id, uri.revision or MAIN, found["tag"] or uri.path_in_repo or None)
