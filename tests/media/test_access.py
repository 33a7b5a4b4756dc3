import sys
import traceback
from urllib.parse import quote

import pytest

from llama_cpp import MediaFetchError
from llama_cpp._call import Call, MediaAccess
from llama_cpp._media.access import allows, is_public

from .loopback import serving
from .samples import read

# Only ever given to pure functions.
PUBLIC = "8.8.8.8 172.32.0.1 100.128.0.1 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::8.8.8.8"
NOT_PUBLIC = """
    0.0.0.0 0.1.2.3 127.0.0.1 127.9.9.9 10.0.0.1 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 192.0.0.192 192.0.2.1
    198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 fe80::1 fe80::1%eth0 fc00::1 fec0::1 ff0e::1 2001:db8::1
    ::ffff:127.0.0.1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:a00:1:: 2001::a00:1
"""


def test_the_address_rule():
    assert [address for address in PUBLIC.split() if not is_public(address)] == []
    assert [address for address in NOT_PUBLIC.split() if is_public(address)] == []


@pytest.mark.parametrize(
    ("entry", "allowed"),
    [
        *((entry, True) for entry in ("store.invalid", "STORE.invalid.", "10.1.2.3", "10.0.0.0/8", "*")),
        *((entry, False) for entry in ("invalid", "a.store.invalid", "10.1.2.4", "10.2.0.0/16", "::/0", "")),
    ],
)
def test_hosts_allow_names_addresses_and_networks(entry, allowed):
    assert allows(MediaAccess(None, (entry,)), "store.invalid", "10.1.2.3") is allowed


def served(root=None, *hosts):
    return Call(MediaAccess(root, hosts))


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]"])
def test_a_private_address_is_refused_under_any_name(server, host):
    with pytest.raises(MediaFetchError, match="no public address"):
        read(f"http://{host}:{server.server_port}/file/a", served())
    assert server.requests == []
    assert read(f"{server.url}/file/a") == b"content"


def test_each_redirect_is_checked(server):
    named, call = f"http://localhost:{server.server_port}", served(None, "localhost")
    with serving() as other:
        assert read(f"{named}/redirect//file/a", call) == b"content"
        with pytest.raises(MediaFetchError, match="no public address"):
            read(f"{named}/redirect/{quote(other.url)}/file/a", call)
    assert other.requests == []


def test_no_proxy_hides_the_address(server, monkeypatch):
    with serving() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        assert read(f"{server.url}/file/a", served(None, "127.0.0.1")) == b"content"
    assert proxy.requests == []


@pytest.fixture
def root(tmp_path):
    for name in ("root/inside", "root-sibling/outside", "outside"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(name.encode())
    return tmp_path / "root"


def refusal(source, root=None):
    with pytest.raises(MediaFetchError) as caught:
        read(source, served(root))
    return "".join(traceback.format_exception(caught.value, limit=0))


def test_without_a_root_no_file_is_read(root):
    assert "not allowed" in refusal(root / "inside")
    assert "not allowed" in refusal((root / "inside").as_uri())
    assert read("data:;base64,YQ==", served()) == b"a"


def test_only_files_under_the_root_are_read(root):
    outside = root.parent / "outside"
    assert {read(s, served(root)) for s in ("inside", root / "inside", (root / "inside").as_uri())} == {b"root/inside"}
    sources = [outside, outside.as_uri(), "../outside", "../absent", "../root-sibling/outside"]
    (message,) = {refusal(source, root) for source in [*sources, root.as_uri() + "/%2e%2e/outside"]}
    assert "outside the media root" in message
    assert root.parent.name not in message + refusal("absent", root)


def test_bare_base64_is_not_resolved_as_a_path(root):
    assert "data:image/png;base64," in refusal("/9j/4AAQ" * 1000, root)


@pytest.mark.skipif(sys.platform == "win32", reason="symlinks need a privilege")
def test_symlinks_are_resolved(root):
    for name, target in {"in": "inside", "out": "../outside", "up": "..", "loop": "loop", "../alias": "root"}.items():
        (root / name).symlink_to(target)
    assert read("in", served(root.parent / "alias")) == b"root/inside"
    for source in ("out", "up/outside", "loop/../out"):
        assert "outside the media root" in refusal(source, root.parent / "alias")
