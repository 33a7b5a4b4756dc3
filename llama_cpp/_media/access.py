"""What a request from a stranger may make this process read."""

import ipaddress
import os
import re
from pathlib import Path

from .._call import MediaAccess
from .fetch_error import MediaFetchError

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = ipaddress.IPv6Network("2000::/3")
# `is_global` passes parts of these in some Python versions: protocol assignments, tunnels, documentation.
_SPECIAL = [ipaddress.ip_network(n) for n in ("192.0.0.0/24", "192.88.99.0/24", "2001::/23", "2002::/16", "3fff::/20")]
# Resolving a path takes quadratic time, and cannot be cancelled.
_LONGEST_PATH = 4096


def _parse(text: str) -> Address:
    """The address, or the IPv4 address that it stands for."""
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address) and (address.ipv4_mapped or address in _NAT64):
        return ipaddress.IPv4Address(address.packed[-4:])
    return address


def is_public(text: str) -> bool:
    """Whether the IP address belongs to one host on the open internet."""
    address = _parse(text)
    if address.version == 6 and address not in _GLOBAL_UNICAST:
        return False
    return address.is_global and not address.is_multicast and not any(address in network for network in _SPECIAL)


def resolve(access: MediaAccess, path: str) -> str:
    """The real path of a file under the root. The refusal is the same whether or not the file exists."""
    if access.root is None:
        raise MediaFetchError("local files are not allowed here; send a data URI instead")
    if len(path) > _LONGEST_PATH:
        raise MediaFetchError("it is too long for a path; base64 needs a prefix such as data:image/png;base64,")
    root = os.path.realpath(access.root)
    wanted = os.path.join(root, path)
    # Windows connects to a share merely to resolve its path, so another drive is refused unresolved.
    if Path(wanted).drive in (Path(root).drive, Path(access.root).drive):
        real = os.path.realpath(wanted)
        # At a symlink loop `realpath` gives up and leaves the links after it unresolved.
        if Path(real).is_relative_to(root) and os.path.realpath(real) == real:
            return real
    raise MediaFetchError("the file lies outside the media root; send a data URI instead")


def allows(access: MediaAccess, host: str, address: str) -> bool:
    """Whether a URL that names `host` may be fetched from the IP address `address`."""
    return is_public(address) or any(_matches(entry, host, address) for entry in access.hosts)


def is_host_entry(entry: str) -> bool:
    """Whether the text has a form that can match as one of `MediaAccess.hosts`."""
    return bool(_network(entry) or re.fullmatch(r"\*|\w[\w.-]*", entry))


def _network(entry: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network | None:
    try:
        return ipaddress.ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        return None


def _matches(entry: str, host: str, address: str) -> bool:
    if network := _network(entry):
        return _parse(address) in network
    return entry == "*" or entry.lower().rstrip(".") == host.lower().rstrip(".")
