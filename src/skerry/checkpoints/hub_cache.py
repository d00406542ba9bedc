"""One repository in the hub client's cache, read by its documented layout: importing the client takes 0.15 s.

Only a commit's list of files can say whether one is absent from the repository or not downloaded yet. The client keeps
such lists when it downloads a whole snapshot, but not for single files, so Skerry keeps those in its own cache.
"""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from skerry.checkpoints.atomic import atomic_file
from skerry.checkpoints.reading import read_json
from skerry.disk_cache import cache_folder, digest, files
from skerry.errors import SkerryError
from skerry.user_files import user_path

COMMIT = re.compile("[0-9a-f]{40}")
Snapshots = dict[Path, Collection[str]]  # each with the names of the repository's files, in the order to try them


class HubCache:
    def __init__(self, repository: str) -> None:
        from huggingface_hub import constants

        self._folder = user_path("HF_HUB_CACHE", constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
        self._log = cache_folder() / "hub" / digest(str(self._folder.absolute()))
        # A revision, its commit at the time and that commit's files, for each finished download. The newest is first.
        self._downloads: list[tuple[str, str, list[str]]] = json.loads(bytes(files.load(self._log) or b"[]"))

    def snapshot(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def listing(self, commit: str) -> Collection[str] | None:
        for _, downloaded, names in self._downloads:
            if downloaded == commit:
                return names
        with suppress(SkerryError):
            tree = read_json(self._folder / "trees" / f"{commit}.json")
            if tree.get("format_version") == 1 and isinstance(tree.get("files"), dict):
                return list(tree["files"])
        return None

    def current(self, revision: str) -> Snapshots:
        """Those to use without asking the hub.

        When Skerry itself moves a branch, to fetch another GGUF file, the files from before stay good. When another
        program does, that is an update.
        """
        commit = self._commit_of(revision)
        if commit is None or (names := self.listing(commit)) is None:
            return {}
        downloaded = self._downloaded(revision)
        return {self.snapshot(commit): names} | (downloaded if self.snapshot(commit) in downloaded else {})

    def last_resort(self, revision: str) -> Snapshots:
        """For when the hub cannot be asked: a download with no list is taken as it is, and then earlier ones."""
        commit, unlisted = self._commit_of(revision), Snapshots()
        if commit and self.listing(commit) is None:
            snapshot = self.snapshot(commit)
            unlisted[snapshot] = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
        return unlisted | self._downloaded(revision)

    def record(self, revision: str, commit: str, names: list[str]) -> None:
        """Note a finished download. A cache that cannot take the note costs a request at each start."""
        others = [each for each in self._downloads if (each[0], each[1]) != (revision, commit)]
        files.save(self._log, json.dumps([(revision, commit, names), *others]).encode())
        if self._commit_of(revision) != commit:  # the client was given the commit, so it has not moved the branch
            with suppress(OSError, SkerryError):
                (branch := self._folder / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
                with atomic_file(branch, len(commit), force=True) as partial:
                    partial.write_text(commit, "utf-8")

    def _downloaded(self, revision: str) -> Snapshots:
        return {self.snapshot(commit): names for asked, commit, names in self._downloads if asked == revision}

    def _commit_of(self, revision: str) -> str | None:
        commit = revision
        if not COMMIT.fullmatch(revision):
            with suppress(OSError, ValueError):
                commit = (self._folder / "refs" / revision).read_text("utf-8").strip()
        return commit if COMMIT.fullmatch(commit) else None
