"""The routes, and what /docs says of them."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response

from .. import llama_types
from . import _llama_server as llama_server
from . import _messages as messages
from . import _responses as responses
from . import _work as work
from . import types
from ._apis import Api, LlamaServerApi, MessagesApi, ResponsesApi, TranscriptionsApi
from ._body import read_body, read_form
from ._failures import Failure
from ._json import JsonResponse
from ._metrics import CONTENT_TYPE
from ._reply import Reply, Service, Unloading, succeed
from ._transcriptions import TranscriptionRequest, transcribe

_OPENAI, _ANTHROPIC, _EXTRAS = "OpenAI V1", "Anthropic", "Extras"


def _described(kind: type[types._Request], media_type: str = "application/json") -> dict[str, Any]:
    """FastAPI would read the body without limits, so it only gets to describe it."""
    return {"requestBody": {"required": True, "content": {media_type: {"schema": kind.model_json_schema()}}}}


def add_routes(app: FastAPI, service: Service) -> None:
    def post(
        path: str, kind: type[types._Request], do: Callable[..., Any], model: str | None = None, **docs: Any
    ) -> None:
        generates = "stream" in kind.model_fields and do is not llama_server.apply_template

        async def endpoint(request: Request) -> Response:
            body = await read_body(request, kind, service.settings)
            api, job = Api(), partial(do, body)
            if isinstance(body, types._Generation):
                api = Api(usage_chunk=bool((body.stream_options or {}).get("include_usage")))
            elif isinstance(body, messages.MessageRequest):
                api = MessagesApi()
            elif isinstance(body, llama_server.InfillRequest):
                api = LlamaServerApi()
            elif isinstance(body, responses.ResponseRequest):
                # Looked up now, so that it cannot expire in the queue.
                api, job = ResponsesApi(), partial(job, service.store, responses.earlier_turns(service.store, body))
            reply = Reply(service, model or body.model, job, api)  # a name that it refuses interrupts nobody
            if service.settings.interrupt_requests and generates:
                service.interrupt_streams()
            return reply

        tag = _ANTHROPIC if path.startswith("/v1/messages") else _OPENAI if path.startswith("/v1/") else _EXTRAS
        app.post(path, name=do.__name__, tags=[tag], openapi_extra=_described(kind), **docs)(endpoint)

    completion, chat = types.CreateCompletionRequest, types.CreateChatCompletionRequest
    post("/v1/completions", completion, work.complete, response_model=llama_types.CreateCompletionResponse)
    post("/v1/engines/copilot-codex/completions", completion, work.complete, "copilot-codex", include_in_schema=False)
    post("/v1/chat/completions", chat, work.chat, response_model=llama_types.CreateChatCompletionResponse)
    post("/v1/responses", responses.ResponseRequest, responses.create_response)
    post("/v1/messages", messages.MessageRequest, messages.create_message)
    post("/v1/messages/count_tokens", messages.CountTokensRequest, messages.count_message_tokens)
    post("/v1/embeddings", types.CreateEmbeddingRequest, work.embed)
    post("/v1/rerank", types.RerankRequest, work.rerank)
    post("/extras/tokenize", types.TokenizeInputRequest, work.tokenize)
    post("/extras/tokenize/count", types.TokenizeInputRequest, work.count_tokens)
    post("/extras/detokenize", types.DetokenizeInputRequest, work.detokenize)
    post("/tokenize", llama_server.TokenizeRequest, llama_server.tokenize_content)
    post("/detokenize", llama_server.DetokenizeRequest, llama_server.detokenize_content)
    post("/apply-template", chat, llama_server.apply_template)
    post("/infill", llama_server.InfillRequest, llama_server.infill)

    form = _described(TranscriptionRequest, "multipart/form-data")

    @app.post("/v1/audio/transcriptions", tags=[_OPENAI], openapi_extra=form)
    async def create_transcription(request: Request) -> Response:
        body = await read_form(request, TranscriptionRequest, service.settings)
        return Reply(service, body.model, partial(transcribe, body), TranscriptionsApi(body.response_format == "text"))

    @app.get("/props", tags=[_EXTRAS])
    async def props(model: str | None = None) -> Response:
        return Reply(service, model, llama_server.properties, Api())

    @app.get("/v1/responses/{response_id}", tags=[_OPENAI])
    async def get_response(response_id: str, request: Request) -> Response:
        if not (stored := service.store.get(response_id)):
            raise responses.not_found(response_id)
        if request.query_params.get("stream", "false").lower() != "false":
            raise Failure(400, "A stored response cannot be streamed.", param="stream")
        return Response(stored.response, media_type=JsonResponse.media_type)

    @app.delete("/v1/responses/{response_id}", tags=[_OPENAI])
    async def delete_response(response_id: str) -> Response:
        if not service.store.delete(response_id):
            raise responses.not_found(response_id)
        return JsonResponse({"id": response_id, "object": "response", "deleted": True})

    _add_model_routes(app, service)

    @app.head("/health", include_in_schema=False)  # as `wget --spider` and uptime monitors ask
    @app.get("/health", tags=[_EXTRAS])
    async def health() -> Response:
        return JsonResponse({"status": "ok"})

    @app.get("/metrics", tags=[_EXTRAS], response_class=Response)
    async def metrics() -> Response:
        service.metrics.stored_bytes.set(service.store.size())
        service.queue.update_metrics()
        return Response(service.metrics.render(), media_type=CONTENT_TYPE)


def _add_model_routes(app: FastAPI, service: Service) -> None:
    common = {"object": "model", "created": int(time.time()), "owned_by": "me", "permissions": []}

    def entry(name: str) -> dict[str, Any]:
        return {"id": name, **common, "status": service.queue.status(name)}

    @app.get("/models", tags=[_EXTRAS])
    @app.get("/v1/models", tags=[_OPENAI])
    async def models() -> Response:
        return JsonResponse({"object": "list", "data": [entry(name) for name in service.catalog.models]})

    @app.get("/v1/models/{name:path}", tags=[_OPENAI])  # a model without an alias is called by its path
    async def model(name: str) -> Response:
        return JsonResponse(entry(service.catalog.exactly(name))) if name else await models()

    async def named_in(request: Request) -> str:
        return service.catalog.exactly((await read_body(request, llama_server.ModelRequest, service.settings)).model)

    @app.post("/models/load", tags=[_EXTRAS], openapi_extra=_described(llama_server.ModelRequest))
    async def load_model(request: Request) -> Response:
        name = await named_in(request)
        if service.queue.status(name)["value"] == "loaded":
            raise Failure(400, "This model is already running.", "model_already_loaded", param="model")
        return Reply(service, name, succeed, Api())

    @app.post("/models/unload", tags=[_EXTRAS], openapi_extra=_described(llama_server.ModelRequest))
    async def unload_model(request: Request) -> Response:
        name = await named_in(request)
        if service.queue.status(name)["value"] == "unloaded":
            raise Failure(400, "This model is not running.", "model_not_loaded", param="model")
        return Unloading(service, name)
