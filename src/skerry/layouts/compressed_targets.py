"""Which of compressed-tensors' groups a module belongs to. Patterns come from the file, so their cost is bounded."""

import time
from collections.abc import Sequence
from typing import Any, NoReturn

from skerry.errors import SkerryError
from skerry.layouts.compressed_config import Scheme
from skerry.layouts.options import Options
from skerry.patterns import compiled, written_out

_PATTERN = "re:"
_MOST_CHARACTERS = 1 << 18  # of all patterns, with their repetitions written out
_FIRST_SECONDS, _SECONDS_FOR_A_MODULE = 2.0, 0.005  # of processor time. A thousand plain patterns take about 1 ms


class Targets:
    def __init__(self, schemes: Sequence[Scheme], options: Options) -> None:
        self._options, self._seconds_left = options, _FIRST_SECONDS
        self._only = schemes[0] if len(schemes) == 1 else None
        self._schemes = {} if self._only else {target: scheme for scheme in schemes for target in scheme.targets}
        patterns = sorted(target for target in self._schemes if target.startswith(_PATTERN))
        if sum(map(written_out, patterns)) > _MOST_CHARACTERS:
            self._refuse(max(patterns, key=written_out), "the patterns are too long or repeat too much")
        self._patterns = {target: self._compiled(target) for target in patterns}

    def scheme_for(self, module: str) -> Scheme | None:
        """As compressed-tensors chooses: a module's name comes before a pattern, and a pattern before its class."""
        if scheme := self._only or self._schemes.get(module):
            return scheme
        self._seconds_left += _SECONDS_FOR_A_MODULE
        matching = next((target for target in self._patterns if self._matches(target, module)), None)
        return self._schemes.get(matching or ("Embedding" if module.endswith("embed_tokens") else "Linear"))

    def _compiled(self, target: str) -> Any:
        try:
            return compiled(target.removeprefix(_PATTERN))
        except SkerryError as error:
            self._refuse(target, str(error))

    def _matches(self, target: str, module: str) -> bool:
        start = time.thread_time()
        try:
            found = self._patterns[target].match(module, timeout=max(self._seconds_left, 0))
        except (TimeoutError, MemoryError):
            self._seconds_left, found = 0, None
        self._seconds_left -= time.thread_time() - start
        if self._seconds_left <= 0:
            self._refuse(target, "matching takes too long")
        return found is not None

    def _refuse(self, target: str, cause: str) -> NoReturn:
        self._options.unsupported(f"the target {target!r:.80} ({cause})", "plain patterns that match quickly")
