"""One repository in the hub client's cache, read by its documented layout: importing the client takes 0.15 s.

That cache cannot say whether a file is absent from the repository or only not downloaded yet. So after a download
the repository's list of files is kept in Skerry's own cache.
"""

import json
from contextlib import suppress
from pathlib import Path

from skerry.checkpoints.atomic import atomic_file
from skerry.checkpoints.reading import read_json
from skerry.disk_cache import cache_folder
from skerry.errors import SkerryError


class HubCache:
    def __init__(self, repository: str) -> None:
        from huggingface_hub import constants

        name = f"models--{repository.replace('/', '--')}"
        self._folder = Path(constants.HF_HUB_CACHE).expanduser() / name
        self._main = self._folder / "refs" / "main"
        self._listings = cache_folder() / "hub" / name

    def snapshot(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def _main_commit(self) -> str | None:
        return self._main.read_text().strip() if self._main.is_file() else None

    def listed_snapshots(self) -> dict[Path, set[str]]:
        """Snapshots with the repository's files at their commit, `main` first. Empty if `main` has no such list."""
        listings = {}
        for path in self._listings.glob("*.json"):
            with suppress(SkerryError, KeyError, TypeError):  # a damaged list is fetched again
                listings[path.stem] = set(read_json(path)["files"])
        main = self._main_commit()
        if main is None or main not in listings:
            return {}
        return {self.snapshot(commit): listings[commit] for commit in (main, *listings)}

    def unlisted_snapshot(self) -> dict[Path, set[str]]:
        """`main` as another program downloaded it, with the files that it has. Empty if its full list is known."""
        main = self._main_commit()
        if main is None or self.listed_snapshots():
            return {}
        snapshot = self.snapshot(main)
        return {snapshot: {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")}}

    def record(self, commit: str, files: list[str]) -> None:
        """Note a finished download. The client moves `main` only when asked for a branch, and it was given a commit."""
        with suppress(OSError, SkerryError):  # a read-only cache costs a request on each start, and nothing else
            _write(self._listings / f"{commit}.json", json.dumps({"files": files}))
            if self._main_commit() != commit:
                _write(self._main, commit)


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path, len(text), force=True) as partial:
        partial.write_text(text)
