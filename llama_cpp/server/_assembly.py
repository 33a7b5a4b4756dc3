"""Puts the application together. All its state is its own, so a process may hold several."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from .. import __version__
from ._catalog import Catalog
from ._edge import Edge
from ._failures import Failure, on_error
from ._metrics import Metrics
from ._queue import ModelQueue
from ._reply import Service
from ._routes import add_routes
from .settings import ModelSettings, ServerSettings


def build_app(settings: ServerSettings, models: Sequence[ModelSettings]) -> FastAPI:
    catalog, metrics = Catalog(models, settings.strict_model_names), Metrics()
    queue = ModelQueue(catalog.models, settings, metrics)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await queue.close()

    app = FastAPI(
        title="llama_cpp server",
        version=__version__,
        lifespan=lifespan,
        exception_handlers={Failure: on_error, HTTPException: on_error},
    )
    app.state._queue = queue
    add_routes(app, Service(settings, catalog, queue, metrics))
    app.add_middleware(Edge, settings=settings, metrics=metrics)
    # Outermost, since a browser's preflight carries no key.
    app.add_middleware(
        CORSMiddleware, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"], allow_credentials=True
    )
    return app
