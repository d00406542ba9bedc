"""The keyword arguments of every call that generates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from types import MappingProxyType
from typing import Any, TypedDict

from skerry.engine import Sampling
from skerry.engine.arguments import check_flag, check_keywords, whole_number
from skerry.engine.logprobs import MOST_ALTERNATIVES
from skerry.errors import SkerryError
from skerry.text.chat.turn import ToolChoice

_SAMPLING = tuple(field.name for field in fields(Sampling))


class GenerationOptions(TypedDict, total=False):
    """Types the keywords. One that is left out or None takes the model's own default."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    reuse_prefix: bool | None  # False neither starts from the prefix cache nor adds to it
    speculate: bool | None  # False drafts nothing; the answer is the same
    seed: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None  # how many alternatives to give with each token's log probability


class ChatOptions(GenerationOptions, total=False):
    """In OpenAI's forms; see docs/tools.md."""

    tool_choice: ToolChoice | None
    response_format: Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None


@dataclass(frozen=True)
class Settings:
    sampling: Sampling
    max_tokens: int | None
    stop: tuple[str, ...]
    ignore_eos: bool
    logprobs: int | None
    reuse_prefix: bool
    speculate: bool

    def for_answers(self, n: int) -> list["Settings"]:
        seed, count = self.sampling.seed, whole_number("n", n, 1)
        if seed is None or count == 1:
            return [self] * count
        return [replace(self, sampling=replace(self.sampling, seed=int(seed) + index)) for index in range(count)]


def check_options(
    options: GenerationOptions, defaults: Mapping[str, Any] = MappingProxyType({}), in_chat: bool = False
) -> Settings:
    check_keywords(options, list((ChatOptions if in_chat else GenerationOptions).__annotations__))
    given: dict[str, Any] = {**defaults, **{name: value for name, value in options.items() if value is not None}}
    stop = given.get("stop", ())
    stop = tuple(stop) if isinstance(stop, list | tuple | set | frozenset) else (stop,)
    if not all(isinstance(text, str) and text for text in stop):
        raise SkerryError(f"stop must be a string that is not empty, or a list of them, not {given['stop']!r}.")
    return Settings(
        Sampling(**{name: given[name] for name in _SAMPLING if name in given}),
        whole_number("max_tokens", given["max_tokens"], 0) if "max_tokens" in given else None,
        stop,
        check_flag("ignore_eos", given.get("ignore_eos", False)),
        whole_number("logprobs", given["logprobs"], 0, MOST_ALTERNATIVES) if "logprobs" in given else None,
        check_flag("reuse_prefix", given.get("reuse_prefix", True)),
        check_flag("speculate", given.get("speculate", True)),
    )
