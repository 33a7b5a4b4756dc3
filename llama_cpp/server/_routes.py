"""The routes, and what /docs says of them."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response

from .. import llama_types
from . import _work as work
from . import types
from ._body import read_body
from ._json import JsonResponse
from ._metrics import CONTENT_TYPE
from ._reply import Reply, Service

_OPENAI, _EXTRAS = "OpenAI V1", "Extras"


def add_routes(app: FastAPI, service: Service) -> None:
    def post(
        path: str, kind: type[types._Request], do: Callable[..., Any], model: str | None = None, **docs: Any
    ) -> None:
        async def endpoint(request: Request) -> Response:
            body = await read_body(request, kind, service.settings)
            usage_chunk = False
            if isinstance(body, types._Generation):
                usage_chunk = bool((body.stream_options or {}).get("include_usage"))
                if service.settings.interrupt_requests:
                    service.interrupt_streams()
            return Reply(service, model or body.model, partial(do, body), usage_chunk=usage_chunk)

        # FastAPI would read the body without limits, so it only gets to describe it.
        described = {"required": True, "content": {"application/json": {"schema": kind.model_json_schema()}}}
        tag = _OPENAI if path.startswith("/v1/") else _EXTRAS
        app.post(path, name=do.__name__, tags=[tag], openapi_extra={"requestBody": described}, **docs)(endpoint)

    completion, chat = types.CreateCompletionRequest, types.CreateChatCompletionRequest
    post("/v1/completions", completion, work.complete, response_model=llama_types.CreateCompletionResponse)
    post("/v1/engines/copilot-codex/completions", completion, work.complete, "copilot-codex", include_in_schema=False)
    post("/v1/chat/completions", chat, work.chat, response_model=llama_types.CreateChatCompletionResponse)
    post("/v1/embeddings", types.CreateEmbeddingRequest, work.embed)
    post("/v1/rerank", types.RerankRequest, work.rerank)
    post("/extras/tokenize", types.TokenizeInputRequest, work.tokenize)
    post("/extras/tokenize/count", types.TokenizeInputRequest, work.count_tokens)
    post("/extras/detokenize", types.DetokenizeInputRequest, work.detokenize)

    entry = {"object": "model", "created": int(time.time()), "owned_by": "me", "permissions": []}

    @app.get("/v1/models", tags=[_OPENAI])
    async def models() -> Response:
        return JsonResponse({"object": "list", "data": [{"id": name, **entry} for name in service.queue.models]})

    @app.head("/health", include_in_schema=False)  # as `wget --spider` and uptime monitors ask
    @app.get("/health", tags=[_EXTRAS])
    async def health() -> Response:
        return JsonResponse({"status": "ok"})

    @app.get("/metrics", tags=[_EXTRAS], response_class=Response)
    async def metrics() -> Response:
        return Response(service.metrics.render(), media_type=CONTENT_TYPE)
