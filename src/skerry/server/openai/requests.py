"""The bodies of /v1/chat/completions and /v1/completions."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from skerry.api.answering.options import GenerationOptions
from skerry.engine.logprobs import MOST_ALTERNATIVES
from skerry.server.bodies import Body, Many, Shape, Stop, Stops
from skerry.server.errors import Failure, not_text, unsupported
from skerry.server.jobs import Chat, Job, Json
from skerry.server.limits import MOST_CHOICES
from skerry.server.openai.choices import ChatWriter, ChoicesWriter, CompletionWriter

Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions


class StreamOptions(Shape):
    include_usage: bool = False
    continuous_usage_stats: bool = False  # vLLM's name for the usage so far in every chunk


class ChoicesBody(Body):
    writer_kind: ClassVar[type[ChoicesWriter]]

    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    max_tokens: int | None = None
    stop: Stops | Stop | None = None
    logit_bias: dict[TokenId, float] = Field(default_factory=dict, fail_fast=True)
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    def writer(self, model_name: str) -> ChoicesWriter:
        usage = self.stream_options
        return self.writer_kind(model_name, self.stream, usage.include_usage, usage.continuous_usage_stats)

    def options(self, max_tokens: int | None, alternatives: int | None) -> GenerationOptions:
        options = self.sampling()
        options["max_tokens"], options["logprobs"] = max_tokens, alternatives
        if self.stop is not None:
            options["stop"] = [text for text in ([self.stop] if isinstance(self.stop, str) else self.stop) if text]
        if self.logit_bias:
            options["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        return options


class ChatBody(ChoicesBody):
    writer_kind = ChatWriter
    refused: ClassVar[Mapping[str, object]] = {
        **dict.fromkeys(("audio", "functions", "moderation")),
        "function_call": "none",
        "modalities": ["text"],
        "verbosity": "medium",
    }

    messages: Many[Json]
    tools: Many[Json] = Field(default_factory=list)
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    response_format: Json | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    reasoning_effort: Effort | None = None

    def job(self) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise Failure(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        if any(message.get("audio") for message in self.messages):  # a template would drop it without a word
            raise not_text("audio")
        tools, variables = self._functions() or None, self.template_variables(self.reasoning_effort)
        chat = Chat(self.messages, tools, self.tool_choice, self.response_format, self.parallel_tool_calls, variables)
        longest = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return Job([chat], self.options(longest, self.top_logprobs if self.logprobs else None), self.n)

    def _functions(self) -> list[Json]:
        """Hosted tools are left out."""
        if any(tool.get("type") == "custom" for tool in self.tools):
            raise unsupported("A custom tool", "Use a function, or /v1/responses.", "tools")
        return [tool for tool in self.tools if "function" in tool or tool.get("type") in (None, "function")]


class CompletionBody(ChoicesBody):
    writer_kind = CompletionWriter
    refused: ClassVar[Mapping[str, object]] = {"suffix": None, "response_format": {"type": "text"}, "tools": None}

    prompt: str | Many[int] | Many[str] | Many[Many[int]]
    logprobs: Alternatives | None = None

    def job(self) -> Job:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts: Any = self.prompt if several else [self.prompt]
        return Job(prompts, self.options(self.max_tokens, self.logprobs), self.n, _COMPLETION_TOKENS)
