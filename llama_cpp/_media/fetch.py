"""Downloads a URL under one deadline, redirects included, and under the access policy."""

import http.client
import socket
import string
import sys
import threading
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import quote, urlsplit

from .._call import Call, MediaAccess
from .._errors import MediaError
from .._limits import limits
from .._native.sockets import wake_readers
from .._pool import map_in_order
from .access import allows
from .bounds import check_file_size, deadline, read_bounded
from .fetch_error import MediaFetchError


class _Dialer:
    """Opens the sockets of one download, and cuts them from any thread."""

    def __init__(self, access: MediaAccess | None) -> None:
        self.access = access
        # Duplicates, because TLS takes the original's descriptor away.
        self._sockets: list[socket.socket] = []
        self._cut = False
        self._lock = threading.Lock()

    def connect(self, target: tuple[str, int], *_: object) -> socket.socket:
        host, access = target[0], self.access
        # One look-up serves both the check and the connection, so a name cannot change its address between them.
        candidates = socket.getaddrinfo(*target, type=socket.SOCK_STREAM)
        allowed = [found for found in candidates if access is None or allows(access, host, str(found[4][0]))]
        if not allowed:
            raise MediaFetchError("its host has no public address and is not among the allowed media hosts")
        for family, *_rest, address in allowed[:-1]:
            with suppress(OSError):
                return self._open(family, address, limits.fetch_seconds / len(allowed))
        return self._open(allowed[-1][0], allowed[-1][4], limits.fetch_seconds)

    def _open(self, family: int, address: Any, timeout: float) -> socket.socket:
        with socket.socket(family, socket.SOCK_STREAM) as connection:
            with self._lock:
                if self._cut:
                    raise ConnectionAbortedError
                self._sockets.append(connection.dup())
            # Some systems cannot cut a socket that is still connecting.
            connection.settimeout(min(timeout, 3600))
            connection.connect(address)
            connection.settimeout(None)
            return connection.dup()

    def cut(self) -> None:
        with self._lock:
            self._cut = True
            for connection in self._sockets:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
                wake_readers(connection)

    def close(self) -> None:
        with self._lock:
            while self._sockets:
                self._sockets.pop().close()


class _Transport(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
    def __init__(self, dialer: _Dialer) -> None:
        urllib.request.HTTPHandler.__init__(self)
        self._dialer = dialer

    def http_open(self, req: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(partial(self._connection, http.client.HTTPConnection), req)

    def https_open(self, req: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(partial(self._connection, http.client.HTTPSConnection), req)

    def _connection(self, kind: Any, host: str, **options: Any) -> Any:
        connection = kind(host, **options)
        connection._create_connection = self._dialer.connect
        return connection


class _Redirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, req: Any, fp: Any, *args: Any, **kwargs: Any) -> urllib.request.Request | None:
        # urllib would read the redirect's own body to its end, however long.
        fp.close()
        return super().redirect_request(req, fp, *args, **kwargs)


@contextmanager
def _opener(dialer: _Dialer) -> Iterator[urllib.request.OpenerDirector]:
    """An opener that speaks http and https only, so that no redirect leads to a file or to FTP."""
    handlers = [
        # Through a proxy, the policy could not see which address is reached.
        urllib.request.ProxyHandler(None if dialer.access is None else {}),
        _Transport(dialer),
        _Redirects(),
        urllib.request.HTTPErrorProcessor(),
        urllib.request.HTTPDefaultErrorHandler(),
        urllib.request.UnknownHandler(),
    ]
    opener = urllib.request.OpenerDirector()
    for handler in handlers:
        opener.add_handler(handler)
    try:
        yield opener
    finally:
        # They and the opener form reference cycles.
        for handler in handlers:
            vars(handler).clear()


def _overdue() -> MediaFetchError:
    return MediaFetchError(f"the download takes longer than llama_cpp.limits.fetch_seconds = {limits.fetch_seconds}")


def _download(opener: urllib.request.OpenerDirector, url: str) -> bytes:
    # Spaces and non-ASCII letters in the path are escaped, as a browser would.
    parts = urlsplit(url)
    path, query = (quote(part, safe=string.punctuation) for part in (parts.path, parts.query))
    with opener.open(parts._replace(path=path, query=query).geturl()) as response:
        check_file_size(response.length or 0)
        data = read_bounded(response.read)
        if response.length:
            raise MediaFetchError(f"the download broke off after {len(data)} bytes")
        return data


def fetch(url: str, call: Call) -> bytes:
    if sys.platform == "win32" and threading.current_thread() is threading.main_thread():
        # There Ctrl-C does not end a read, so another thread does the reading.
        return map_in_order(fetch, [url], call, n_threads=2)[0]
    with (
        closing(_Dialer(call.access)) as dialer,
        _opener(dialer) as opener,
        deadline(call, limits.fetch_seconds, dialer.cut, _overdue),
    ):
        try:
            return _download(opener, url)
        except MediaError:
            raise
        except urllib.error.HTTPError as error:
            error.close()
            raise MediaFetchError(f"the server answered with HTTP status {error.code}") from error
        except urllib.error.URLError as error:
            if isinstance(error.reason, MediaFetchError):
                raise MediaFetchError(str(error.reason)) from None
            raise MediaFetchError(f"the download failed: {error.reason}") from error
        except (OSError, ValueError, OverflowError, http.client.HTTPException) as error:
            raise MediaFetchError(f"the download failed: {error!r:.200}") from error
