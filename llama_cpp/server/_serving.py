"""Runs the application under uvicorn until a signal comes, and then drains it."""

import asyncio
import functools
import logging
import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

import uvicorn
from fastapi import FastAPI

from .settings import ServerSettings

# For the last answers to go out, after which uvicorn cuts the connections that are left.
_PARTING_SECONDS = 5


def serve(make_app: Callable[[], FastAPI], settings: ServerSettings) -> None:
    """uvicorn reads the TLS files before it calls `make_app`, so a wrong one does not wait for the model to load."""
    make_app = functools.cache(make_app)

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            queue = make_app().state._queue
            queue.abandons_loads = True
            # At its own deadline uvicorn sends a bare 500 and logs a traceback. A closed queue answers 503.
            draining = asyncio.create_task(super().shutdown(sockets))
            await asyncio.wait([draining], timeout=settings.drain_timeout)
            await queue.close()
            await draining
            if queue.is_loading:
                logging.getLogger("uvicorn.error").info("Exiting without the model that is still loading.")
                os._exit(0)  # any other exit waits for that thread

    if settings.ssl_keyfile and not settings.ssl_certfile:
        sys.exit("ssl_keyfile needs ssl_certfile beside it.")
    config = uvicorn.Config(
        make_app,
        factory=True,
        # httptools drops the body of a request that offers an upgrade, as Java's client does with each.
        http="h11",
        host=settings.host,
        port=settings.port,
        ssl_keyfile=settings.ssl_keyfile,
        ssl_certfile=settings.ssl_certfile,
        timeout_graceful_shutdown=settings.drain_timeout + _PARTING_SECONDS,
    )
    try:
        config.load()
    except OSError as error:
        files = " and ".join(filter(None, (settings.ssl_certfile, settings.ssl_keyfile)))
        sys.exit(f"Cannot read a TLS certificate and its key, in PEM form, from {files}: {error}")
    server = Server(config)
    # Where it cannot listen, uvicorn logs why and exits.
    with suppress(KeyboardInterrupt, SystemExit):
        server.run()
    if not server.started:
        sys.exit(f"The server did not start on {settings.host}, port {settings.port}.")
