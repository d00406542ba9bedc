"""Failures as each API spells them, and as the log may show them."""

import logging
import traceback
from typing import Any

from pydantic import ValidationError
from starlette.responses import JSONResponse

from skerry.api.answering.prompts import TooLong
from skerry.errors import SkerryError

_LONGEST_MESSAGE = 1000  # some quote a bad value


class Failure(SkerryError):
    """An error with its HTTP status."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message if len(message) <= _LONGEST_MESSAGE else message[:_LONGEST_MESSAGE] + "...")
        self.status, self.code, self.param = status, code, param

    def for_openai(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = "server_error" if self.status >= 500 else kinds.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        kinds = {
            401: "authentication_error",
            403: "permission_error",
            404: "not_found_error",
            413: "request_too_large",
            429: "rate_limit_error",
        }
        kind = "api_error" if self.status >= 500 else kinds.get(self.status, "invalid_request_error")
        # Claude Code knows by these words that it should shorten the conversation.
        opening = "prompt is too long. " if self.code == "context_length_exceeded" else ""
        return {"type": "error", "error": {"type": kind, "message": opening + str(self)}}

    def body(self, path: str) -> dict[str, Any]:
        return self.for_anthropic() if path.startswith("/v1/messages") else self.for_openai()

    def response(self, path: str) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return JSONResponse(self.body(path), self.status, headers)


def unsupported(what: str, remedy: str = "Leave it out.", param: str | None = None) -> Failure:
    return Failure(400, f"{what} is not supported. {remedy}", "unsupported_parameter", param)


def as_failure(error: Exception) -> Failure:
    """A fault of the server's own is logged."""
    if isinstance(error, Failure):
        return error
    if isinstance(error, ValidationError):
        deepest = max(error.errors(include_input=False), key=lambda detail: len(detail["loc"]))
        # pydantic names each member of a union that it tried, such as list[Part].
        path = ".".join(str(key) for key in deepest["loc"] if "[" not in str(key) and key not in ("str", "int"))
        return Failure(400, f"{path or 'The body'}: {deepest['msg']}.", param=path or None)
    if isinstance(error, SkerryError):
        return Failure(400, str(error), "context_length_exceeded" if isinstance(error, TooLong) else None)
    log_fault("A request failed", error)
    return Failure(500, f"The server failed with {type(error).__name__}. Its log says where.")


def log_fault(what: str, error: BaseException) -> None:
    """Shows where, and leaves out the exception's message, which may quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("skerry.server").error("%s with %s at:\n%s", what, type(error).__name__, frames.rstrip())
