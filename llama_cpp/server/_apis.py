"""How each API frames a stream, and where its replies say what they have used."""

from typing import Any

from starlette.responses import PlainTextResponse, Response

from .._core.events import Usage
from .._wire.openai import read_usage
from ._failures import Failure
from ._json import JsonResponse, encode

Json = dict[str, Any]


class Api:
    """OpenAI's completions, and every route without a stream. An instance serves one request."""

    ending = b"data: [DONE]\n\n"

    def __init__(self, usage_chunk: bool = False) -> None:
        self._usage_chunk = usage_chunk

    def usage(self, sent: Json) -> Usage | None:
        """Of a whole reply, or of the one chunk that has the final counts."""
        return read_usage(sent)

    def whole(self, result: Json) -> Response:
        return JsonResponse(result)

    def event(self, chunk: Json) -> bytes:
        """Empty for a chunk that the client did not ask for."""
        if not chunk["choices"]:
            return _data(chunk) if self._usage_chunk else b""
        if chunk["choices"][0]["finish_reason"] == "abort":
            chunk["choices"][0]["finish_reason"] = "length"  # OpenAI's clients know no "abort"
        return _data(chunk)

    def failed(self, failure: Failure) -> bytes:
        """What ends a stream in place of `ending`."""
        return _data(failure.body())


class ResponsesApi(Api):
    ending = b""

    def __init__(self) -> None:
        self._n_sent = 0
        self._response: Json = {}
        self._output: list[Json] = []

    def usage(self, sent: Json) -> Usage | None:
        if not (usage := sent.get("response", sent).get("usage")):
            return None
        return Usage(usage["input_tokens"], usage["output_tokens"], usage["input_tokens_details"]["cached_tokens"])

    def event(self, chunk: Json) -> bytes:
        self._n_sent += 1
        self._response = chunk.get("response", self._response)
        if chunk["type"] == "response.output_item.done":
            self._output.append(chunk["item"])
        return _named(chunk)

    def failed(self, failure: Failure) -> bytes:
        # The documented event is flat, but the official client raises only for one with an `error`.
        error = failure.body()["error"]
        first = error | {"type": "error", "sequence_number": self._n_sent, "error": error}
        reason = {"code": "server_error" if failure.status >= 500 else "invalid_prompt", "message": error["message"]}
        response = self._response | {"status": "failed", "error": reason, "output": self._output}
        last = {"type": "response.failed", "sequence_number": self._n_sent + 1, "response": response}
        return _named(first) + _named(last)


class MessagesApi(Api):
    ending = b""

    def usage(self, sent: Json) -> Usage | None:
        if not (usage := sent.get("usage")):
            return None
        cached = usage["cache_read_input_tokens"]
        return Usage(usage["input_tokens"] + cached, usage["output_tokens"], cached)

    def event(self, chunk: Json) -> bytes:
        return _named(chunk)

    def failed(self, failure: Failure) -> bytes:
        return _named(failure.anthropic_body())


class TranscriptionsApi(Api):
    def __init__(self, as_text: bool) -> None:
        self._as_text = as_text

    def whole(self, result: Json) -> Response:
        if not self._as_text:
            return JsonResponse(result)
        return PlainTextResponse(result["text"], headers={"x-content-type-options": "nosniff"})

    def usage(self, sent: Json) -> Usage:
        usage = sent["usage"]
        return Usage(usage["input_tokens"], usage["output_tokens"], usage["input_tokens_details"]["cached_tokens"])


class LlamaServerApi(Api):
    ending = b""

    def usage(self, sent: Json) -> Usage | None:
        if not sent["stop"]:
            return None
        return Usage(sent["tokens_evaluated"], sent["tokens_predicted"], sent["timings"]["cache_n"])

    def event(self, chunk: Json) -> bytes:
        return _data(chunk)


def _data(content: Json) -> bytes:
    return b"data: %b\n\n" % encode(content)


def _named(content: Json) -> bytes:
    return b"event: %b\n%b" % (content["type"].encode(), _data(content))
