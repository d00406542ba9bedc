"""Writing the inputs and outputs of the parts that rules ask to see: a safetensors file for each part in each step."""

import logging
import os
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import numpy as np

from skerry.errors import SkerryError
from skerry.executor import Chunk, Executor
from skerry.layers.decoder import Decoder
from skerry.layers.tapping import tapped
from skerry.rules import Rule, deciding_rule

MOST_FILES = 1_000_000  # small ones would use up a disk's entries before its space


class Dumps:
    """Of one loaded model. `decoder` is the one to run, in an executor that has been through `numbering`.

    They stop for good, with a warning, before they fill a disk or when one cannot be written. The model runs on.
    """

    def __init__(self, decoder: Decoder, rules: Sequence[Rule]) -> None:
        self._run = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
        self._step, self._files, self._bytes, self._is_stopped = -1, 0, 0, False
        self._chunks: Sequence[Chunk] = ()
        self._folders: dict[Path, _Folder] = {}
        watchers = {}
        for weight in decoder.weights:
            if (rule := deciding_rule(rules, weight, "dump")) and rule.dump:
                watchers[weight] = self._folder(rule.dump, rule.origin)
        self.decoder = tapped(decoder, watchers) if watchers else decoder

    def numbering(self, executor: Executor) -> Executor:
        return cast(Executor, _Numbering(executor, self)) if self._folders else executor

    def begin(self, chunks: Sequence[Chunk]) -> None:
        """The limits apply between steps, so that the last step is whole."""
        if not self._is_stopped:
            self._step, self._chunks = self._step + 1, chunks
            for folder in self._folders:
                with self._stopping_at_an_error(folder):
                    folder.mkdir(parents=True, exist_ok=True)  # the user may have deleted it to make room
                    if self._bytes > shutil.disk_usage(folder).free:
                        self._stop(f"they have taken half of the room that {folder} had")
            if self._files >= MOST_FILES:
                self._stop(f"they have reached the limit of {MOST_FILES:,} files")

    def end(self) -> None:
        self._chunks = ()

    def write(self, folder: Path, part: str, tensors: Mapping[str, np.ndarray]) -> None:
        """Outside a step, as when a backend checks itself, there is nothing to write."""
        if not self._chunks or not (count := len(tensors["output"])):
            return
        rows = [
            (token, chunk.start + offset, sequence, offset >= len(chunk.tokens) - chunk.outputs)
            for sequence, chunk in enumerate(self._chunks)
            for offset, token in enumerate(chunk.tokens)
        ]
        table = np.array(rows if count == len(rows) else [row for row in rows if row[3]], np.int32)
        described = {**tensors, "tokens": table[:, 0], "positions": table[:, 1], "sequences": table[:, 2]}
        path = folder / f"{self._run}.{self._step:06d}.{re.sub(r'[^A-Za-z0-9_.]', '_', part)}.safetensors"
        with self._stopping_at_an_error(path):
            self._bytes += _write_new(path, described)
            self._files += 1

    @contextmanager
    def _stopping_at_an_error(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._stop(f"{path} cannot be written ({error.strerror})")

    def _stop(self, cause: str) -> None:
        if not self._is_stopped:
            logging.getLogger("skerry").warning(
                f"Dumps stop at step {self._step}, because {cause}. To dump more, make room and load the model again."
            )
        self._is_stopped, self._chunks = True, ()

    def _folder(self, path: Path, origin: str) -> "_Folder":
        try:
            path = path.resolve()
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SkerryError(
                f"Cannot make the folder {path} for the dumps of {origin}: {error.strerror}. Give that rule another."
            ) from None
        return self._folders.setdefault(path, _Folder(path, self))


class _Folder:
    def __init__(self, path: Path, dumps: Dumps) -> None:
        self._path, self._dumps = path, dumps
        self._unfinished: dict[str, dict[str, np.ndarray]] = defaultdict(dict)

    def see(self, part: str, tensor: str, values: np.ndarray) -> None:
        self._unfinished[part][tensor] = values.astype(np.int32 if tensor == "experts" else np.float32)
        if tensor == "output":
            self._dumps.write(self._path, part, self._unfinished.pop(part))


class _Numbering:
    def __init__(self, executor: Executor, dumps: Dumps) -> None:
        self._executor, self._dumps = executor, dumps

    def __getattr__(self, name: str) -> Any:
        return getattr(self._executor, name)

    def run(self, chunks: Sequence[Chunk], state: np.ndarray | None = None) -> np.ndarray:
        self._dumps.begin(chunks)
        try:
            return self._executor.run(chunks, state)
        finally:
            self._dumps.end()


def _write_new(path: Path, tensors: Mapping[str, np.ndarray]) -> int:
    """Gives its size. Only the user may read it, since it holds their tokens."""
    from skerry.checkpoints.safetensors_writer import arrays_file

    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        try:
            file.writelines(arrays_file(tensors))
            file.flush()
        except BaseException:
            with suppress(OSError):
                path.unlink()
            raise
        return file.tell()
