"""Choosing the next token, with the meaning and order that transformers gives each setting."""

import ctypes
import functools
import math
import os
import random
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from skerry.backends.cpu.vector import InstructionSet, Native, best_instruction_set, compile_kernel
from skerry.engine.arguments import check_number, whole_number
from skerry.engine.sampler_kernel import NOTHING_ALLOWED, WIDTH, Settings, choose_token, choose_tokens
from skerry.errors import SkerryError

_SCRATCH = Settings.names.index("scratch")
_COLDEST = 1e-30  # keeps 1 / temperature within float32


@dataclass(frozen=True)
class Sampling:
    """Applied in the order of the fields. Each default turns its stage off."""

    repetition_penalty: float = 1.0  # on every token of the prompt and of the answer so far
    presence_penalty: float = 0.0  # subtracted once for a token that is in the answer so far, as OpenAI has it
    frequency_penalty: float = 0.0  # subtracted for each time that it is there
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        check_number("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        if not isinstance(self.logit_bias, Mapping):
            raise SkerryError(f"logit_bias must map token ids to numbers, not be {type(self.logit_bias).__name__}.")
        for bias in self.logit_bias.values():
            check_number("A value in logit_bias", bias, -100, 100)
        check_number("temperature", self.temperature, 0)
        whole_number("top_k", self.top_k, 0)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            whole_number("seed", self.seed, 0)


@functools.cache
def sampling_kernel(isa: InstructionSet | None) -> Native:
    return compile_kernel(isa or best_instruction_set(), choose_token)


@functools.cache
def batch_kernel() -> Native:
    return compile_kernel(best_instruction_set(), choose_tokens)


def _address_of(values: np.ndarray) -> int:
    """Of a contiguous array. `ndarray.ctypes` runs Python code, which is slow on the cold caches after a step."""
    return ctypes.addressof(ctypes.c_char.from_buffer(values.data)) if values.flags.writeable else values.ctypes.data


class Sampler:
    """One sequence's sampler. A choice depends only on the logits, the tokens so far and the seed."""

    def __init__(
        self, sampling: Sampling, vocabulary: int, prompt_tokens: int, isa: InstructionSet | None = None
    ) -> None:
        self._kernel = sampling_kernel(isa)
        self._sampling, self._vocabulary = sampling, vocabulary
        self._seed = int.from_bytes(os.urandom(8)) if sampling.seed is None else int(sampling.seed)
        self._history = array("i")
        self._prompt_tokens = prompt_tokens
        penalties = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
        self._penalizes = penalties != (1, 0, 0)
        self._takes_largest = sampling.temperature == 0 and not self._penalizes and not sampling.logit_bias
        biased = [whole_number("A token id in logit_bias", token, 0, vocabulary - 1) for token in sampling.logit_bias]
        self._biases = np.array(biased, np.int32), np.array(list(sampling.logit_bias.values()), np.float32)
        self._settings = Settings.pack(
            vocabulary=vocabulary,
            penalty=float(sampling.repetition_penalty),
            presence_penalty=float(sampling.presence_penalty),
            frequency_penalty=float(sampling.frequency_penalty),
            biases=len(biased),
            biased_tokens=self._biases[0],
            bias_values=self._biases[1],
            coldness=1 / max(float(sampling.temperature), _COLDEST),
            greedy=int(sampling.temperature == 0),
            top_k=sampling.top_k if sampling.top_k < vocabulary else 0,
            top_p=float(sampling.top_p),
            min_p=float(sampling.min_p),
            key=random.Random(self._seed).getrandbits(63),
        )
        self._address = self._settings.ctypes.data

    def choose(self, logits: np.ndarray, tokens: Sequence[int], mask: np.ndarray | None = None) -> int:
        """The token to follow `tokens`: valid ids, which only grow from one call to the next.

        `logits` is left as it is. `mask` is a `Constraint`'s.
        """
        if self._takes_largest and mask is None:  # on cold caches, several times quicker than the kernel and its copy
            token = int(logits.argmax())  # the first NaN, if there is one
            if not math.isfinite(logits[token]):
                raise not_a_number()
            return token
        row = np.ascontiguousarray(logits, np.float32)
        if row.shape != (self._vocabulary,):
            raise ValueError(f"expected {self._vocabulary} logits, not {row.shape}")
        allowed = 0 if mask is None else self._whole_mask(mask)
        history = self._history_of(tokens)
        scratch = np.empty(math.ceil(self._vocabulary / WIDTH + 1) * WIDTH, np.float32)  # a waiting sequence keeps none
        self._settings[_SCRATCH] = -(-_address_of(scratch) // (4 * WIDTH)) * 4 * WIDTH  # no load straddles a cache line
        token = self._kernel(self._address, _address_of(row), len(tokens), self._prompt_tokens, allowed, history)
        if token == NOTHING_ALLOWED:
            raise SkerryError("The constraint on the answer allows no next token. Check its schema or grammar.")
        if token < 0:
            raise not_a_number()
        return token

    def choices(self, tokens: list[int], logits: int, stride: int, rows: int) -> list[tuple[int, ...]]:
        """`Choice` records for the positions after `tokens`, whose float32 logits start at the address `logits`.

        With penalties there is only the first, since each of the others depends on the one before.
        """
        history = self._history_of(tokens)
        return [
            (self._address, logits + row * stride, len(tokens) + row, self._prompt_tokens, history, 0)
            for row in range(1 if history else rows)
        ]

    def draw(self, tokens: list[int]) -> "Draw":
        """What `choose` would do after `tokens`, for another process."""
        self._history_of(tokens)
        return Draw(self._seeded, self._prompt_tokens, len(tokens), self._history[:])

    @functools.cached_property
    def _seeded(self) -> Sampling:
        return replace(self._sampling, logit_bias=dict(self._sampling.logit_bias), seed=self._seed)

    def _history_of(self, tokens: Sequence[int]) -> int:
        """An address, or 0 if nothing is penalised."""
        if not self._penalizes:
            return 0
        self._history.extend(tokens[len(self._history) :])
        return self._history.buffer_info()[0]

    def _whole_mask(self, mask: np.ndarray) -> np.ndarray:
        """A tokenizer may have fewer ids than the model has logits, or more."""
        words = np.zeros(math.ceil(self._vocabulary / WIDTH), np.int32)
        given = mask.reshape(-1).view(np.int32)[: len(words)]
        words[: len(given)] = given
        return words


class Draw(NamedTuple):
    sampling: Sampling  # with a seed
    prompt_tokens: int
    length: int
    history: "array[int]"  # empty if nothing is penalised

    def tokens(self, logits: np.ndarray, draft: Sequence[int]) -> list[int]:
        """One for each row, up to the first that is not the draft's. None at all if one cannot be chosen."""
        sampler = Sampler(self.sampling, logits.shape[1], self.prompt_tokens)
        chosen, history = list[int](), self.history[:]
        for row in logits:
            try:
                token = sampler.choose(row, history or range(self.length + len(chosen)))
            except SkerryError:
                return []
            chosen.append(token)
            if chosen != list(draft[: len(chosen)]):
                break
            if history:
                history.append(token)
        return chosen


class NotANumber(SkerryError):
    """Whatever the request left in the cache may be to blame."""


def not_a_number() -> NotANumber:
    return NotANumber(
        "The model's logits are NaN or infinite. Its weights are probably damaged: download or quantize it again."
    )
