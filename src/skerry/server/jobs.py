"""The one kind of request that every API is translated to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from skerry.api.answering.chat import ChatStream
from skerry.api.answering.completion import Stream
from skerry.api.answering.options import GenerationOptions
from skerry.api.model import Model

Json = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    """The arguments of `Model.stream_chat`."""

    messages: list[Json]
    tools: list[Json] | None
    tool_choice: str | Json | None
    response_format: Json | None
    parallel_tool_calls: bool
    variables: Json

    def count_tokens(self, model: Model) -> int:
        return model.count_chat_tokens(
            self.messages, self.tools, tool_choice=self.tool_choice, chat_template_kwargs=self.variables
        )

    def streams(self, model: Model, n: int, options: GenerationOptions) -> list[ChatStream]:
        return model.chat_streams(
            n,
            self.messages,
            self.tools,
            tool_choice=self.tool_choice,
            response_format=self.response_format,
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.variables,
            **options,
        )


@dataclass(frozen=True)
class Job:
    prompts: Sequence[Chat | str | list[int]]
    options: GenerationOptions  # None where the client left one out
    choices: int = 1  # answers to each prompt
    usual_max_tokens: int | None = None  # the API's own default

    @property
    def answers(self) -> int:
        return len(self.prompts) * self.choices

    @property
    def only_warms(self) -> bool:
        """Asking for no tokens is how clients have a prompt computed into the cache."""
        return self.options.get("max_tokens") == 0

    def with_defaults(self, defaults: GenerationOptions) -> "Job":
        options: Json = {"max_tokens": self.usual_max_tokens}
        for given in (defaults, self.options):
            options |= {name: value for name, value in given.items() if value is not None}
        return Job(self.prompts, cast(GenerationOptions, options), self.choices)

    def open(self, model: Model) -> list[Stream | ChatStream]:
        """Renders and tokenizes, which is slow. The streams are not started."""
        options = self.options.copy()
        if self.only_warms:
            options["max_tokens"] = 1  # which the writer drops
        streams: list[Stream | ChatStream] = []
        for prompt in self.prompts:
            if isinstance(prompt, Chat):
                streams += prompt.streams(model, self.choices, options)
            else:
                streams += model.streams(self.choices, prompt, **options)
        return streams
