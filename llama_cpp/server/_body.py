"""A request's body, read within limits and checked."""

import codecs
from collections.abc import AsyncGenerator
from typing import TypeVar

import anyio
import anyio.lowlevel
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from .._core.embedding import as_batch
from .._limits import limits
from . import types
from ._failures import HUNG_UP, Failure
from .settings import ServerSettings

Body = TypeVar("Body", bound=BaseModel)
_FORM_FIELDS = 64
_FORM_PIECE_BYTES = 2**16


async def read_body(request: Request, kind: type[Body], settings: ServerSettings) -> Body:
    data = await _receive(request, settings)
    try:
        # This parser refuses lone surrogates, and more than 200 levels of nesting.
        content = from_json(data.removeprefix(codecs.BOM_UTF8), cache_strings="keys")
    except ValueError as error:
        raise Failure(400, f"The request body {_json_fault(str(error))}.", "invalid_json") from None
    if not isinstance(content, dict):
        raise Failure(400, "The request body must be a JSON object.", "invalid_json")
    for name, advice in kind.lacking.items() if issubclass(kind, types._AgentRequest) else ():
        if content.get(name):
            # With that code, Anthropic's client goes on without a thread.
            code = "thread_unsupported_request" if name == "thread" else "unsupported_parameter"
            raise Failure(400, f"This server does not support {name}. {advice}.", code, param=name)
    try:
        body = kind.model_validate(content)
    except ValidationError as error:
        raise _refusal(error) from None
    _check_answer_size(body, settings)
    return body


async def read_form(request: Request, kind: type[Body], settings: ServerSettings) -> Body:
    """A multipart form with at most one file, which becomes its bytes."""
    data = await _receive(request, settings)
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise Failure(400, "The request body must be multipart/form-data.")
    try:
        form = await MultiPartParser(request.headers, _pieces(data), max_files=1, max_fields=_FORM_FIELDS).parse()
    except (MultiPartException, ValueError) as error:
        raise Failure(400, f"The request body is not a valid form: {error}") from None
    try:
        # Browsers send the fields that were left empty too.
        filled = {name: value for name, value in form.items() if value != ""}
        return kind.model_validate({k: v if isinstance(v, str) else await v.read() for k, v in filled.items()})
    except ValidationError as error:
        raise _refusal(error) from None
    finally:
        await form.close()


async def _pieces(data: bytearray) -> AsyncGenerator[bytes, None]:
    """Other requests go on between them, since the parser runs on the event loop."""
    for start in range(0, len(data), _FORM_PIECE_BYTES):
        yield bytes(data[start : start + _FORM_PIECE_BYTES])
        await anyio.lowlevel.checkpoint()


def _json_fault(said: str) -> str:
    if "recursion limit" in said:
        return "is nested too deeply"
    if "hex escape" in said:
        return f"holds half a surrogate pair, as a text that was cut inside an emoji does: {said}"
    return f"is not valid JSON: {said}"


def _refusal(error: ValidationError) -> Failure:
    problems = error.errors(include_input=False)
    field = str(problems[0]["loc"][0])
    # A field that may take several forms has a problem for each.
    reasons = dict.fromkeys(p["msg"].removeprefix("Value error, ") for p in problems if p["loc"][0] == field)
    return Failure(400, f"{field}: {'; or: '.join(reasons)}.", param=field)


def _check_answer_size(body: BaseModel, settings: ServerSettings) -> None:
    """A small body can ask for an answer that fills the memory."""
    if isinstance(body, (types.CreateEmbeddingRequest, types.RerankRequest)):
        field = "documents" if isinstance(body, types.RerankRequest) else "input"
        if len(as_batch(getattr(body, field))) > settings.max_inputs:
            raise Failure(400, f"{field} has more than the server's max_inputs of {settings.max_inputs}.", param=field)
    elif isinstance(body, types._Generation):
        is_text = isinstance(body, types.CreateCompletionRequest)
        n_prompts = len(as_batch(body.prompt)) if isinstance(body, types.CreateCompletionRequest) else 1
        field, n_choices = "logprobs" if is_text else "top_logprobs", max(n_prompts, 1) * (body.n or 1)
        if n_prompts > 1 and n_choices > settings.max_inputs:
            message = f"The prompts times n are more than the server's max_inputs of {settings.max_inputs}."
            raise Failure(400, message, param="prompt")
        if (getattr(body, field) or 0) * n_choices > limits.served_logprobs:
            message = f"{field} times the number of choices may be at most {limits.served_logprobs}."
            raise Failure(400, message, param=field)


async def _receive(request: Request, settings: ServerSettings) -> bytearray:
    declared = request.headers.get("content-length", "")
    _check_size(int(declared) if declared.isdecimal() else 0, settings)
    data, more = bytearray(), True
    while more:
        try:
            with anyio.fail_after(settings.client_timeout):
                message = await request.receive()
        except TimeoutError:
            raise Failure(408, "The request body stopped coming.", headers={"connection": "close"}) from None
        if message["type"] == "http.disconnect":
            raise Failure(HUNG_UP, "The client hung up.")
        data += message.get("body", b"")
        _check_size(len(data), settings)
        more = message.get("more_body", False)
    return data


def _check_size(size: int, settings: ServerSettings) -> None:
    if size > settings.max_body_bytes:
        message = f"The request body is larger than the server's max_body_bytes of {settings.max_body_bytes}."
        raise Failure(413, message, "request_too_large")
