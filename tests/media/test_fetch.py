import gc
import shutil
import socket
import ssl
import subprocess
import threading
from urllib.parse import quote

import psutil
import pytest

from llama_cpp import CancelledError, MediaFetchError, MediaLimitError
from llama_cpp._call import Call
from tests.support.ctrl_c import ENDED_BY_CTRL_C, INTERRUPTIBLE, press_ctrl_c
from tests.support.process import ROOT, end, python_command

from .loopback import serving
from .samples import read

pytestmark = pytest.mark.timeout(30)


def test_a_download_and_its_redirects(server):
    server.files["ä b"] = b"other"
    assert read(f"{server.url}/file/a") == b"content"
    assert read(f"{server.url}/file/ä b") == b"other"
    assert read(f"{server.url}/redirect//file/a") == b"content"
    assert read(f"{server.url}/wordy_redirect//file/a") == b"content"


@pytest.mark.parametrize(
    ("path", "message"),
    [("missing", "status 404"), ("loop", "status 302"), ("announces/99", "broke off"), ("garbage", "failed")],
)
def test_a_server_that_fails(server, path, message):
    with pytest.raises(MediaFetchError, match=message):
        read(f"{server.url}/{path}")


@pytest.mark.parametrize("url", ["http://", "http://[", "http://127.0.0.1:port/"])
@pytest.mark.usefixtures("server")
def test_a_malformed_url(url):
    with pytest.raises(MediaFetchError, match="failed"):
        read(url)


def test_a_redirect_leads_to_no_other_scheme(server, tmp_path):
    (tmp_path / "a").write_bytes(b"private")
    for target, message in (((tmp_path / "a").as_uri(), "302"), (server.url.replace("http", "ftp"), "unknown url")):
        with pytest.raises(MediaFetchError, match=message):
            read(f"{server.url}/redirect/{quote(target)}")


@pytest.mark.parametrize("path", ["silent", "slow_head", "slow_body", "redirect//slow_body"])
def test_one_deadline_covers_every_way_to_stall(server, limits, path):
    limits.fetch_seconds = 0.2
    with pytest.raises(MediaFetchError, match="fetch_seconds"):
        read(f"{server.url}/{path}")


@pytest.mark.usefixtures("server")
def test_the_deadline_covers_the_tls_handshake(limits):
    limits.fetch_seconds = 0.3
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(MediaFetchError, match="fetch_seconds"):
        read(f"https://127.0.0.1:{mute.getsockname()[1]}/")


@pytest.mark.parametrize("path", ["endless", "announces/2000001"])
def test_too_long_a_body(server, limits, path):
    limits.media_bytes = 2_000_000
    with pytest.raises(MediaLimitError, match="media_bytes"):
        read(f"{server.url}/{path}")


def test_cancelling_ends_a_stalled_download(server):
    call = Call()
    canceller = threading.Thread(target=lambda: server.reached.wait(20) and call.cancel())
    canceller.start()
    with pytest.raises(CancelledError):
        read(f"{server.url}/silent", call)
    canceller.join()
    assert not call.on_cancel


@pytest.mark.timeout(120)
def test_ctrl_c_ends_a_stalled_download(server):
    code = "import sys, llama_cpp, tests.media.samples as s; llama_cpp.limits.fetch_seconds = 999; s.read(sys.argv[1])"
    with subprocess.Popen(python_command(code, f"{server.url}/silent"), cwd=ROOT, **INTERRUPTIBLE) as child:
        try:
            assert server.reached.wait(60)
            press_ctrl_c(child)
            assert child.wait(30) == ENDED_BY_CTRL_C
        finally:
            end(child)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
@pytest.mark.usefixtures("server")
def test_https_checks_the_certificate(tmp_path, monkeypatch):
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test"
    subprocess.run([*make.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with serving(tls) as secure:
        with pytest.raises(MediaFetchError, match="CERTIFICATE_VERIFY_FAILED"):
            read(f"{secure.url}/file/a")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        assert read(f"{secure.url}/file/a") == b"content"


def test_the_proxy_of_the_environment_is_used(server, monkeypatch):
    with serving() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        with pytest.raises(MediaFetchError, match="404"):
            read(f"{server.url}/file/a")
    assert (proxy.requests, server.requests) == ([f"{server.url}/file/a"], [])


def test_a_download_leaves_no_socket_thread_or_cycle(server):
    def timers():
        return {thread for thread in threading.enumerate() if isinstance(thread, threading.Timer)}

    before = timers()  # on Windows, pytest's own
    read(f"{server.url}/file/a")
    gc.collect()
    read(f"{server.url}/redirect//file/a")
    assert gc.collect() == 0
    with pytest.raises(MediaFetchError):
        read(f"{server.url}/missing")
    assert not [c for c in psutil.Process().net_connections() if c.raddr and c.raddr.port == server.server_port]
    assert timers() == before
