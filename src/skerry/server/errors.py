"""Failures as each API spells them, and as the log may show them."""

import logging
import re
import traceback
from typing import Any

from pydantic import ValidationError
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Scope

from skerry.api.answering.prompts import TooLong
from skerry.errors import SkerryError

_LONGEST_MESSAGE = 1000  # some quote a bad value
_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPICS_KINDS = _KINDS | {404: "not_found_error", 413: "request_too_large"}
_UNION_MEMBER = re.compile(r"(constrained-)?str|.*\[.*")  # as pydantic names it in a path, such as list[Part]


class Failure(SkerryError):
    """An error with its HTTP status."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message if len(message) <= _LONGEST_MESSAGE else message[:_LONGEST_MESSAGE] + "...")
        self.status, self.code, self.param = status, code, param

    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _KINDS.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        kind = "api_error" if self.status >= 500 else _ANTHROPICS_KINDS.get(self.status, "invalid_request_error")
        # Claude Code knows by these words that it should shorten the conversation.
        opening = "prompt is too long. " if self.code == "context_length_exceeded" else ""
        return {"type": "error", "error": {"type": kind, "message": opening + str(self)}}

    def response(self, scope: Scope) -> JSONResponse:
        """In the form of the API that was called. Both have /v1/models, where the client's headers decide."""
        is_anthropics = scope["path"].startswith("/v1/messages") or (
            scope["path"].startswith("/v1/models") and "anthropic-version" in Headers(scope=scope)
        )
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return JSONResponse(self.for_anthropic() if is_anthropics else self.for_openai(), self.status, headers)


def unsupported(what: str, remedy: str = "Leave it out.", param: str | None = None) -> Failure:
    return Failure(400, f"{what} is not supported. {remedy}", "unsupported_parameter", param)


def not_text(kind: str) -> Failure:
    return unsupported(f"Content of type {kind}", "This server takes text only.")


def as_failure(error: Exception) -> Failure:
    """A fault of the server's own is logged."""
    if isinstance(error, Failure):
        return error
    if isinstance(error, ValidationError):
        return _malformed(error)
    if isinstance(error, SkerryError):
        return Failure(400, str(error), "context_length_exceeded" if isinstance(error, TooLong) else None)
    log_fault("A request failed", error)
    return Failure(500, f"The server failed with {type(error).__name__}. Its log says where.")


def _malformed(error: ValidationError) -> Failure:
    """pydantic tries each member of a union. The one that was meant gets deepest, or at least has the right type."""
    meant = max(error.errors(include_input=False), key=lambda each: (len(each["loc"]), "_type" not in each["type"]))
    path = ".".join(str(key) for key in meant["loc"] if not _UNION_MEMBER.fullmatch(str(key)))[:_LONGEST_MESSAGE]
    return Failure(400, f"{path or 'The body'}: {meant['msg']}.", param=path or None)


def log_fault(what: str, error: BaseException) -> None:
    """Shows where, and leaves out the exception's message, which may quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("skerry.server").error("%s with %s at:\n%s", what, type(error).__name__, frames.rstrip())
