"""Errors as clients see them: in OpenAI's or Anthropic's shape, with nothing about this machine."""

import traceback
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Scope

from .. import _errors as errors
from .._native.log import logger
from ._json import JsonResponse

# nginx's status for a client that left before the answer. Only the metrics see it.
HUNG_UP = 499
_LONGEST_MESSAGE = 1000
_CODES = (
    (errors.GrammarError, "invalid_grammar"),
    (errors.MediaError, "invalid_media"),
    (errors.InvalidTokenError, "invalid_token"),
)
_ANTHROPIC_TYPES = {401: "authentication_error", 404: "not_found_error", 408: "timeout_error", 429: "rate_limit_error"}


class Failure(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        *,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.headers = status, code, param, headers

    def body(self) -> dict[str, Any]:
        message = _printable(str(self))
        kind = "invalid_request_error" if self.status < 500 else "internal_server_error"
        error = {
            "message": message,
            "type": "rate_limit_error" if self.status == 429 else kind,
            "param": self.param and _printable(self.param),
            "code": self.code,
        }
        # llama-cpp-python refuses a key in FastAPI's shape.
        return {"error": error} | ({"detail": message} if self.status == 401 else {})

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        # Agents look for these words, and then shorten their history.
        opening = "prompt is too long. " if self.code == "context_length_exceeded" else ""
        details = {"details": {"error_code": self.code}} if self.code else {}
        return {"type": "error", "error": {"type": kind, "message": opening + _printable(str(self)), **details}}

    def response(self, scope: Scope) -> Response:
        return JsonResponse(self.anthropic_body() if is_anthropic(scope) else self.body(), self.status, self.headers)


def is_anthropic(scope: Scope) -> bool:
    path: str = scope["path"] + "/"
    return path.startswith(("/v1/messages/", scope.get("root_path", "") + "/v1/messages/"))


def _printable(text: str) -> str:
    """Messages quote the request, which may be long and may have been cut inside a character."""
    half = _LONGEST_MESSAGE // 2
    text = text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]} ... {text[-half:]}"
    return text.encode(errors="backslashreplace").decode()


def as_failure(error: Exception) -> Failure:
    """Only errors that blame the request are passed on in their own words."""
    if isinstance(error, Failure):
        return error
    if isinstance(error, errors.ContextLengthError):
        # Clients look for OpenAI's words as well as for its code.
        limit = f"{error.n_ctx} tokens" if error.n_ctx else "reached"
        message = f"This model's maximum context length is {limit}. {error}"
        return Failure(400, message, "context_length_exceeded", param="messages")
    if isinstance(error, errors.InvalidArgumentError):
        return Failure(400, str(error), next((code for kind, code in _CODES if isinstance(error, kind)), None))
    if isinstance(error, (errors.ClosedError, errors.CancelledError)):
        return Failure(503, "The server is shutting down.", "shutting_down")
    log_failure("A request failed", error)
    if isinstance(error, errors.NoMoreWorkersError):
        message = "The model's process keeps dying, and is not started again until the model is unloaded and loaded."
        return Failure(503, message, "worker_keeps_dying")
    if isinstance(error, errors.WorkerError):
        return Failure(503, "The model's process has died. Try again. The server's log says why.", "worker_died")
    if isinstance(error, MemoryError):
        return Failure(503, "The server is out of memory. Try again, or send less.", "out_of_memory")
    return Failure(500, "The server failed on this request. Its log says why.")


def log_failure(what: str, error: Exception) -> None:
    """The error is quoted, since it may hold a client's text."""
    logger.error("%s: %a\n%s", what, error, "".join(traceback.format_tb(error.__traceback__)).rstrip())


async def on_error(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return as_failure(error).response(request.scope)
    failure = Failure(error.status_code, str(error.detail))
    # From the router, or from a route that a program has added, whose clients expect its `detail` as it is.
    body = failure.anthropic_body() if is_anthropic(request.scope) else failure.body()
    return JsonResponse(body | {"detail": error.detail}, error.status_code, error.headers)
