"""What the bodies of all the APIs share."""

import codecs
from abc import abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import from_json

from skerry.api.answering.options import GenerationOptions
from skerry.server.errors import Failure, unsupported
from skerry.server.jobs import Job, Json
from skerry.server.limits import LONGEST_STOP, MOST_BRACKETS, MOST_STOPS
from skerry.server.writers import Writer

_T = TypeVar("_T")

# Checking stops at the first wrong entry. A body has room for millions, and each error takes a kilobyte.
Many = Annotated[list[_T], Field(fail_fast=True)]
Stop = Annotated[str, Field(max_length=LONGEST_STOP)]
Stops = Annotated[Many[Stop], Field(max_length=MOST_STOPS)]

# Other local servers' fields that would change the answer, each with the value at which it does nothing.
_EXTENSIONS = MappingProxyType(
    {
        **dict.fromkeys(("grammar", "json_schema", "structured_outputs", "chat_template", "documents", "lora")),
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "logits_processors")),
        **dict.fromkeys(("stop_token_ids", "allowed_token_ids", "bad_words", "truncate_prompt_tokens", "samplers")),
        **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a", "min_tokens"), 0),
        **dict.fromkeys(("typical_p", "tfs_z", "repeat_penalty", "length_penalty", "best_of"), 1),
        **dict.fromkeys(("echo", "use_beam_search", "continue_final_message", "include_stop_str_in_output"), False),
        "add_generation_prompt": True,
        "prompt_logprobs": None,
        "top_n_sigma": -1,
        "n_predict": -1,
    }
)


class Shape(BaseModel):
    """A JSON object. A null counts as left out, and fields that are not named are ignored: clients keep adding them."""

    model_config = ConfigDict(strict=True, defer_build=True)

    readable: ClassVar[tuple[str, ...]] = ()  # if there are any, an object of another "type" is not looked into

    @model_validator(mode="before")
    @classmethod
    def _what_counts(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if cls.readable and given.get("type") not in (None, *cls.readable):
            return {"type": given["type"]}
        return {name: value for name, value in given.items() if value is not None}


class Body(Shape):
    """A request to generate. The Python API checks the ranges of the options."""

    refused: ClassVar[Mapping[str, object]] = {}  # as _EXTENSIONS, for this API's own fields

    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    ignore_eos: bool = False
    chat_template_kwargs: Json = Field(default_factory=dict)

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        if raw.count(b"{") + raw.count(b"[") > MOST_BRACKETS:
            raise Failure(413, f"The body has over {MOST_BRACKETS} opening brackets. Send less.", "body_too_large")
        try:
            given = from_json(raw.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False, cache_strings=False)
        except ValueError as error:
            raise Failure(400, f"The body is not valid JSON in UTF-8: {error}.") from None
        if not isinstance(given, dict):
            raise Failure(400, "The body must be a JSON object.")
        for name, harmless in {**_EXTENSIONS, **cls.refused}.items():
            if given.get(name) not in (None, "", [], {}, harmless):
                raise unsupported(name, param=name)
        return cls.model_validate(given)

    @abstractmethod
    def job(self) -> Job: ...

    @abstractmethod
    def writer(self, model_name: str) -> Writer: ...

    def sampling(self) -> GenerationOptions:
        return GenerationOptions(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=0 if self.top_k == -1 else self.top_k,  # vLLM's way to keep all
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            seed=None if self.seed is None else self.seed % 2**64,  # OpenAI's are signed
            ignore_eos=self.ignore_eos,
        )

    def template_variables(self, effort: str | None, thinks: bool | None = None) -> Json:
        """Each family's template reads one of these names and ignores the others."""
        variables: Json = {}
        if effort is not None:
            nearest = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
            variables["reasoning_effort"] = nearest.get(effort, effort)
            thinks = False if effort == "none" else thinks
        if thinks is not None:
            variables |= {"enable_thinking": thinks, "thinking": thinks}
        return variables | self.chat_template_kwargs
