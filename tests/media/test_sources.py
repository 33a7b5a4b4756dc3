import base64
import os
import random
import sys
from urllib.error import URLError
from urllib.parse import quote, quote_from_bytes

import pytest

from llama_cpp import MediaError, MediaFetchError, MediaLimitError
from llama_cpp._media.sources import describe

from .samples import read

SPELLINGS = {
    "plain": lambda data: base64.b64encode(data).decode(),
    "unpadded": lambda data: base64.b64encode(data).decode().rstrip("="),
    "url-safe": lambda data: base64.urlsafe_b64encode(data).decode(),
    "wrapped": lambda data: base64.encodebytes(data).decode().replace("\n", "\r\n "),
    "percent-encoded": lambda data: quote(base64.b64encode(data).decode(), safe=""),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    "header", ["data:image/png;base64,", "DATA:text/plain;charset=utf-8;BASE64,", "data:image/png,"]
)
def test_base64_in_every_spelling(spelling, header):
    for size in (0, 1, 2, 3, 200, 201, 202):
        data = random.Random(size).randbytes(size)
        assert read(header + SPELLINGS[spelling](data)) == data


def test_a_data_uri_without_base64():
    data = bytes(range(256))
    assert read("data:image/png," + quote_from_bytes(data)) == data


@pytest.mark.parametrize(
    "uri", ["data:image/png;base64", "data:;base64,abcde", "data:;base64,ab*d", "data:;base64,\ud800"]
)
def test_a_broken_data_uri(uri):
    with pytest.raises(MediaError, match="base64"):
        read(uri)


def test_a_file_by_every_name(tmp_path, monkeypatch):
    path = tmp_path / "ä b#1%20.png"
    path.write_bytes(b"content")
    monkeypatch.chdir(tmp_path)
    for source in (path, str(path), path.name, path.as_uri(), path.as_uri().replace("//", "//localhost", 1)):
        assert read(source) == b"content"


def test_buffers():
    assert [read(kind(b"ab")) for kind in (bytes, bytearray, memoryview)] == [b"ab"] * 3


# In the system's own words. Wine's differ from those of Windows.
NOT_THERE = "No such file|cannot find the|not found"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("no such.png", NOT_THERE),
        ("", NOT_THERE),
        ("a\0b", "malformed"),
        ("x" * 100_000, "cannot be read"),
        ("file://[/a", "malformed"),
        ("file://folder/a.png", "cannot name a host"),
        ("unknown://a", "only data:"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_an_unreadable_source_is_both_errors_of_the_reference(source, message):
    with pytest.raises(URLError, match=message) as caught:
        read(source)
    assert isinstance(caught.value, ValueError)


def test_a_source_of_another_type():
    with pytest.raises(MediaError, match="not int"):
        read(0)


@pytest.mark.skipif(sys.platform == "win32", reason="needs named pipes and terminals")
@pytest.mark.timeout(20)
def test_pipes_devices_and_folders_are_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    ends = os.openpty()
    try:
        for path in (tmp_path / "pipe", os.ttyname(ends[1]), tmp_path):
            with pytest.raises(MediaFetchError, match="not a regular file"):
                read(path)
    finally:
        for end in ends:
            os.close(end)


def test_every_kind_of_source_obeys_the_size_limit(tmp_path, limits):
    (tmp_path / "a").write_bytes(bytes(100))
    for source in (
        bytes(100),
        tmp_path / "a",
        "data:;base64," + SPELLINGS["plain"](bytes(100)),
        "data:," + "%00" * 100,
    ):
        limits.media_bytes = 100
        assert read(source) == bytes(100)
        limits.media_bytes = 99
        with pytest.raises(MediaLimitError, match="media_bytes = 99"):
            read(source)


def test_descriptions_are_short_and_keep_secrets():
    assert describe("https://me:secret@host.invalid/a.png?key=secret", None) == "'https://host.invalid/a.png'"
    assert describe("data:image/png;base64,AAAA", None) == "a data URI"
    assert describe("a\nb.png", None) == r"'a\nb.png'"
    assert len(describe("x" * 10_000, None)) < 210
