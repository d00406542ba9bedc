"""Choosing the next token, with the meaning and order that transformers gives each setting."""

import functools
import math
import random
from array import array
from dataclasses import dataclass

import numpy as np

from skerry.backends.cpu.vector import InstructionSet, Native, best_instruction_set, compile_kernel
from skerry.engine.arguments import check_number, whole_number
from skerry.engine.sampler_kernel import WIDTH, Settings, choose_token
from skerry.errors import SkerryError

_COLDEST = 1e-30  # keeps 1 / temperature within float32


@dataclass(frozen=True)
class Sampling:
    """Applied in the order of the fields. Each default turns its stage off."""

    repetition_penalty: float = 1.0  # on every token of the prompt and of the answer so far
    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        check_number("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        check_number("temperature", self.temperature, 0)
        whole_number("top_k", self.top_k, 0)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            whole_number("seed", self.seed, 0)


@functools.cache
def _kernel(isa: InstructionSet | None) -> Native:
    return compile_kernel(isa or best_instruction_set(), choose_token)


class Sampler:
    """One sequence's sampler. A choice depends only on the logits, the tokens so far and the seed."""

    def __init__(self, sampling: Sampling, vocabulary: int, isa: InstructionSet | None = None) -> None:
        self._kernel = _kernel(isa)
        self._vocabulary = vocabulary
        self._history = array("i")
        self._penalizes = sampling.repetition_penalty != 1
        self._takes_largest = sampling.temperature == 0 and not self._penalizes
        self._scratch = np.empty(math.ceil(vocabulary / WIDTH + 1) * WIDTH, np.float32)
        self._settings = Settings.pack(
            vocabulary=vocabulary,
            scratch=self._scratch[-self._scratch.ctypes.data // 4 % WIDTH :],  # no load straddles a cache line
            penalty=float(sampling.repetition_penalty),
            coldness=1 / max(float(sampling.temperature), _COLDEST),
            greedy=int(sampling.temperature == 0),
            top_k=sampling.top_k if sampling.top_k < vocabulary else 0,
            top_p=float(sampling.top_p),
            min_p=float(sampling.min_p),
            key=random.Random(None if sampling.seed is None else int(sampling.seed)).getrandbits(63),
        )
        self._address = self._settings.ctypes.data

    def choose(self, logits: np.ndarray, tokens: list[int]) -> int:
        """The token to follow `tokens`, which are valid ids and only grow between calls. `logits` is left as it is."""
        if self._takes_largest:  # on cold caches, several times quicker than the kernel and its copy
            token = int(logits.argmax())  # the first NaN, if there is one
            if not math.isfinite(logits[token]):
                raise not_a_number()
            return token
        row = np.ascontiguousarray(logits, np.float32)
        if row.shape != (self._vocabulary,):
            raise ValueError(f"expected {self._vocabulary} logits, not {row.shape}")
        if self._penalizes:
            self._history.extend(tokens[len(self._history) :])
        token = self._kernel(self._address, row, len(tokens), *self._history.buffer_info())
        if token < 0:
            raise not_a_number()
        return token


def not_a_number() -> SkerryError:
    return SkerryError(
        "The model's logits are NaN or infinite. Its weights are probably damaged: download or quantize it again."
    )
