"""What every request passes on its way in and out: the API key, its id, and the count of requests."""

import hashlib
import hmac
import re
import time
import uuid

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ._failures import HUNG_UP, Failure
from ._metrics import Metrics
from .settings import ServerSettings

_HARMLESS_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")


class Edge:
    def __init__(self, app: ASGIApp, settings: ServerSettings, metrics: Metrics) -> None:
        self._app, self._root_path, self._metrics = app, settings.root_path, metrics
        # Digests are compared, so that the time taken does not show the key's length either.
        self._key = None if settings.api_key is None else hashlib.sha256(settings.api_key.encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._root_path:
            scope["root_path"] = self._root_path
        if scope["type"] == "http":
            await self._serve(scope, receive, send)
        elif scope["type"] == "lifespan" or self._admits(scope, Headers(scope=scope)):
            await self._app(scope, receive, send)
        else:
            await send({"type": "websocket.close", "code": 1008})

    def _admits(self, scope: Scope, headers: Headers) -> bool:
        if self._key is None or scope["path"] in ("/health", scope.get("root_path", "") + "/health"):
            return True
        scheme, _, token = headers.get("authorization", "").encode("latin-1").partition(b" ")
        offered = token if scheme.lower() == b"bearer" else b"", headers.get("x-api-key", "").encode("latin-1")
        return any(hmac.compare_digest(hashlib.sha256(key.strip()).digest(), self._key) for key in offered)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, headers, status = time.perf_counter(), Headers(scope=scope), HUNG_UP
        request_id = headers.get("x-request-id", "")
        if not _HARMLESS_ID.fullmatch(request_id):
            request_id = uuid.uuid4().hex

        async def stamped(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [
                    *message.get("headers", ()),
                    (b"x-request-id", request_id.encode()),
                    (b"request-id", request_id.encode()),  # Anthropic's name
                    (b"openai-processing-ms", b"%d" % ((time.perf_counter() - started) * 1000)),
                ]
            await send(message)

        app = self._app
        if not self._admits(scope, headers):
            refusal = Failure(401, "Invalid API key", "invalid_api_key", headers={"www-authenticate": "Bearer"})
            app = refusal.response(scope)
        try:
            await app(scope, receive, stamped)
        except Exception:
            status = 500
            raise
        finally:
            # The route's pattern, never the path that the client wrote.
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.requests.labels(route, status).inc()
            self._metrics.request_seconds.labels(route).observe(time.perf_counter() - started)
