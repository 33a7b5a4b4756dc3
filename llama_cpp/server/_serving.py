"""Runs the application under uvicorn until a signal comes, and then drains it."""

import asyncio
import errno
import os
import socket
import ssl
import sys
from contextlib import suppress

import uvicorn
from fastapi import FastAPI

from .settings import ServerSettings

# For the last answers to go out, after which uvicorn cuts the connections that are left.
_PARTING_SECONDS = 5


class _NeedsPassphrase(Exception):
    pass


def _decline_passphrase() -> str:
    raise _NeedsPassphrase


def check_can_serve(settings: ServerSettings) -> None:
    """Raises what uvicorn would find only after the model has loaded, and report at length."""
    if settings.ssl_keyfile and not settings.ssl_certfile:
        raise ValueError("ssl_keyfile needs ssl_certfile beside it.")
    for path in (settings.ssl_keyfile, settings.ssl_certfile):
        if path and not os.path.exists(path):
            raise ValueError(f"The TLS file {path} does not exist.")
    if settings.ssl_certfile:
        try:
            with suppress(_NeedsPassphrase):  # for which uvicorn will ask, and once is enough
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, _decline_passphrase)
        except OSError as error:
            raise ValueError(f"The TLS files are not a certificate and its key, in PEM form: {error}") from None
    try:
        _try_binding(settings.host, settings.port)
    except OSError as error:
        raise ValueError(f"Cannot listen on {settings.host}, port {settings.port}: {error.strerror}.") from None


def _try_binding(host: str, port: int) -> None:
    addresses = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    for family, kind, protocol, _, address in addresses:
        try:
            with socket.socket(family, kind, protocol) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
                if family == socket.AF_INET6:
                    probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, True)  # as asyncio does
                probe.bind(address)
        except OSError as error:
            # A name's IPv6 address may be unusable while the other serves.
            if len(addresses) == 1 or error.errno in (errno.EADDRINUSE, errno.EACCES):
                raise


def serve(app: FastAPI, settings: ServerSettings) -> None:
    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            # At its own deadline uvicorn sends a bare 500 and logs a traceback. A closed queue answers 503.
            draining = asyncio.create_task(super().shutdown(sockets))
            await asyncio.wait([draining], timeout=settings.drain_timeout)
            await app.state._queue.close()
            await draining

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
