"""Requests made from the clients' own types, and answers held to them. The types are generated from each API's spec."""

import functools
import json
import types
import typing
from collections import abc
from dataclasses import dataclass
from typing import Any

import anthropic.types as claude
import openai.types as gpt
import openai.types.chat as chat
import openai.types.responses as responses
from anthropic.types.beta import message_count_tokens_params, message_create_params
from pydantic import BaseModel, TypeAdapter
from typing_extensions import get_type_hints, is_typeddict

from skerry.server.anthropic.requests import MessageBody
from skerry.server.openai.requests import ChatBody, CompletionBody
from skerry.server.openai.response_requests import ResponseBody
from tests.server.harness import HI, WEATHER

# The fields whose text is meant for the model.
WORDS = {"text", "content", "refusal", "output", "thinking", "arguments", "input", "data", "context", "title"}
WORDS |= {"description", "instructions", "system", "prompt"}


@dataclass(frozen=True, eq=False)
class Api:
    name: str
    path: str
    request: Any
    least: dict  # a valid request for one token
    whole: Any
    event: Any = None
    error: Any = gpt.ErrorObject
    body: Any = None  # Skerry's own class

    def parse(self, body):
        return self.body.parse(json.dumps(body).encode())

    def tools(self, **more):
        """The weather tool in this API's form."""
        function = {"name": "weather", "input_schema" if "messages" in self.path else "parameters": WEATHER, **more}
        forms = {CHAT: {"type": "function", "function": function}, RESPONSES: {"type": "function", **function}}
        return None if self is COMPLETIONS else [forms.get(self, function)]

    def __str__(self):
        return self.name


CHAT = Api(
    "chat",
    "/v1/chat/completions",
    chat.completion_create_params.CompletionCreateParamsNonStreaming,
    {"messages": HI, "max_tokens": 1},
    chat.ChatCompletion,
    chat.ChatCompletionChunk,
    body=ChatBody,
)
COMPLETIONS = Api(
    "completions",
    "/v1/completions",
    gpt.completion_create_params.CompletionCreateParamsNonStreaming,
    {"prompt": "Hi", "max_tokens": 1},
    gpt.Completion,
    gpt.Completion,
    body=CompletionBody,
)
RESPONSES = Api(
    "responses",
    "/v1/responses",
    responses.response_create_params.ResponseCreateParamsNonStreaming,
    {"input": "Hi", "max_output_tokens": 1},
    responses.Response,
    responses.ResponseStreamEvent,
    body=ResponseBody,
)
MESSAGES = Api(
    "messages",
    "/v1/messages",
    message_create_params.MessageCreateParamsNonStreaming,  # the beta's, which has every field
    {"messages": HI, "max_tokens": 1},
    claude.Message,
    claude.RawMessageStreamEvent,
    claude.ErrorResponse,
    MessageBody,
)
COUNTING = Api(
    "count_tokens",
    "/v1/messages/count_tokens",
    message_count_tokens_params.MessageCountTokensParams,
    {"messages": HI},
    claude.MessageTokensCount,
    error=claude.ErrorResponse,
)
GENERATING = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)
APIS = (*GENERATING, COUNTING)

_DEPTH = 3  # of objects within a field
fields_of = functools.cache(get_type_hints)


def values(kind, name, seen, depth=_DEPTH):
    """One value for each choice in a type. An object comes bare, and when first met also with each field in turn."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if is_typeddict(kind):
        yield (bare := _bare(kind))
        if depth and kind not in seen:
            seen.add(kind)
            for key, field in fields_of(kind).items():
                given = (bare | {key: value} for value in values(field, key, seen, depth - 1))
                yield from (each for each in given if each != bare)
    elif origin in (typing.Union, types.UnionType):
        yield from (value for member in inner for value in values(member, name, seen, depth))
    elif origin is typing.Literal:
        yield from inner if depth == _DEPTH else inner[:1]
    elif origin in (list, abc.Iterable, abc.Sequence):
        yield from ([value] for value in values(inner[0], name, seen, depth))
    elif origin is dict:
        yield {"7": next(values(inner[1], "", seen, depth))} if inner[1] is not object else {"type": "object"}
    elif kind is str:
        yield f"said_{name}" if name in WORDS else "tool"
    else:
        yield from {bool: [True, False], int: [2], float: [0.5], object: [{}]}.get(kind, [])


@functools.cache
def variations(api):
    """Each field's name, with a value for every choice in its type. A message stands between two from the user."""
    found = []
    for name, kind in fields_of(api.request).items():
        for value in values(kind, name, set()):
            is_conversation = name in ("messages", "input") and isinstance(value, list)
            found.append((name, [*HI, *value, *HI] if is_conversation else value))
    return found


@functools.cache
def _bare(kind):
    hints = get_type_hints(kind, include_extras=True)
    required = [key for key, hint in hints.items() if typing.get_origin(hint) is typing.Required]
    return {key: next(values(fields_of(kind)[key], key, set(), 0)) for key in required}


@functools.cache
def _adapter(kind):
    return TypeAdapter(kind)


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def strictly(kind, text, additions=("reasoning_content", "store")):
    """Nothing is converted, and there are no fields but the type's own and `additions`."""
    json.loads(text, parse_constant=_refuse)
    parsed = _adapter(kind).validate_json(text, strict=True)
    assert set(_unknown_fields(parsed)) <= set(additions), text
    return parsed


def _unknown_fields(value):
    if isinstance(value, BaseModel):
        yield from value.model_extra
        value = list(vars(value).values())
    for each in value if isinstance(value, list) else ():
        yield from _unknown_fields(each)


def error_of(api, response):
    if api.error is claude.ErrorResponse:
        # Anthropic's page on errors has this type for a 413, and its client's union has not.
        return strictly(api.error, response.text.replace("request_too_large", "invalid_request_error")).error
    assert response.json().keys() == {"error"}
    return strictly(api.error, json.dumps(response.json()["error"]))
