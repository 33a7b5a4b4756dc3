"""Turns what a content part points at into bytes."""

import binascii
import os
import re
import stat
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

from .._call import Call, MediaAccess
from .._errors import MediaError
from .access import resolve
from .bounds import check_file_size, read_bounded
from .fetch_error import MediaFetchError

_BYTES = (bytes, bytearray, memoryview)
_URL = re.compile(r"\s*(data:|file:|[a-z][a-z0-9+.-]+://)", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_NOT_BASE64 = bytes(byte for byte in range(256) if not re.match(rb"[A-Za-z0-9+/]", bytes([byte])))


def _scheme(source: object) -> str | None:
    match = _URL.match(source) if isinstance(source, str) else None
    return match[1].rstrip(":/").lower() if match else None


def read_source(source: Any, call: Call) -> bytes:
    """The content of a data URI, a path, a `file:` or http(s) URL, or bytes."""
    if isinstance(source, _BYTES):
        check_file_size(memoryview(source).nbytes)
        return bytes(source)
    if not isinstance(source, (str, os.PathLike)):
        raise MediaError(f"expected a URL, a path, bytes or a PIL image, not {type(source).__name__}")
    scheme = _scheme(source)
    if scheme is None:
        return _read_file(os.fsdecode(source), call.access)
    url = str(source).strip()
    if scheme == "data":
        return _read_data_uri(url)
    if scheme == "file":
        return _read_file(_path_of(url), call.access)
    if scheme in ("http", "https"):
        from .fetch import fetch

        return fetch(url, call)
    raise MediaFetchError("only data:, file:, http: and https: URLs can be read")


def describe(source: object, access: MediaAccess | None) -> str:
    """A source in a few words for an error message: no payload, password or query, and no path under a policy."""
    scheme = _scheme(source)
    if scheme == "data":
        return "a data URI"
    if not isinstance(source, (str, os.PathLike)):
        return type(source).__name__
    name = os.fsdecode(source)
    if scheme not in (None, "file"):
        name = re.sub(r"//[^/]*@", "//", re.split("[?#]", name, maxsplit=1)[0][:1000], count=1)
    elif access is not None:
        return "a local file"
    return repr(name if len(name) <= 200 else f"{name[:100]}...{name[-100:]}")


def _read_data_uri(uri: str) -> bytes:
    comma = uri.find(",")
    if comma < 0:
        raise MediaError("a data URI needs a comma before its payload: data:image/png;base64,...")
    # No encoding takes more than three characters a byte, so this refuses nothing that would fit.
    check_file_size((len(uri) - comma) // 4)
    payload = uri[comma + 1 :].encode("utf-8", "replace")
    if b"%" in payload:
        payload = unquote_to_bytes(payload)
    letters = payload.translate(_FROM_URL_SAFE, b" \t\r\n=")
    if len(letters.translate(None, _NOT_BASE64)) == len(letters) and len(letters) % 4 != 1:
        # Also where ";base64" is missing: llama-cpp-python never looks for it.
        check_file_size(len(letters) * 3 // 4)
        return binascii.a2b_base64(letters + b"==")
    if "base64" in uri[:comma].lower():
        raise MediaError("its payload is not valid base64")
    check_file_size(len(payload))
    return payload


def _path_of(url: str) -> str:
    from urllib.request import url2pathname

    try:
        parts = urlsplit(url)
        if re.fullmatch("[A-Za-z]:.*", parts.netloc):  # file://C:/photo.jpg
            return url2pathname(f"/{parts.netloc}{parts.path}")
        if parts.netloc.lower() in ("", "localhost"):
            return url2pathname(parts.path)
    except (ValueError, OSError):
        raise MediaFetchError("the file: URL is malformed") from None
    raise MediaFetchError("a file: URL cannot name a host; write file:///absolute/path")


def _open_at_once(path: str, flags: int) -> int:
    # Opening a named pipe would wait for a writer.
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _check_regular(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise MediaFetchError("it is a folder, pipe or device, not a regular file")
    check_file_size(status.st_size)


def _read_file(path: str, access: MediaAccess | None) -> bytes:
    try:
        if access is not None:
            path = resolve(access, path)
        # Before, as opening a device can have effects; after, as the path may have changed.
        _check_regular(os.stat(path))
        with open(path, "rb", opener=_open_at_once) as file:
            _check_regular(os.fstat(file.fileno()))
            return read_bounded(file.read)
    except MediaError:
        raise
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "the path is malformed"
        raise MediaFetchError(f"the file cannot be read: {reason}") from (error if access is None else None)
