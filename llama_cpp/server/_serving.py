"""Runs the application under uvicorn until a signal comes, and then drains it."""

import asyncio
import logging
import socket
import sys
from contextlib import suppress

import uvicorn
from fastapi import FastAPI

from .._native.log import logger
from .settings import ServerSettings

# For the last answers to go out, after which uvicorn cuts the connections that are left.
_PARTING_SECONDS = 5


def serve(app: FastAPI, settings: ServerSettings) -> None:
    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            # At its own deadline uvicorn sends a bare 500 and logs a traceback. A closed gate answers 503.
            draining = asyncio.create_task(super().shutdown(sockets))
            await asyncio.wait([draining], timeout=settings.drain_timeout)
            await app.state._gate.close()
            await draining

    # A verbose projector logs the prompt, whose lines must not pass for the server's own.
    logger.handlers[0].setFormatter(logging.Formatter("llama_cpp: %(message)s"))
    config = uvicorn.Config(
        app,
        host=settings.host,
        port=settings.port,
        ssl_keyfile=settings.ssl_keyfile,
        ssl_certfile=settings.ssl_certfile,
        timeout_graceful_shutdown=settings.drain_timeout + _PARTING_SECONDS,
    )
    server = Server(config)
    with suppress(KeyboardInterrupt):
        server.run()
    if not server.started:
        sys.exit("The server did not start.")
