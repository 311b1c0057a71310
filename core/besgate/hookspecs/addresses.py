"""The addresses that the service does not connect to for a user, unless the site has listed them.

What listens on loopback, or on a link as a cloud's metadata does, trusts whoever can reach it.
"""

import contextlib
import ipaddress
import socket
from collections.abc import Iterable

_LOCALHOST = ("127.0.0.1", "::1")


class ForbiddenAddress(PermissionError):
    """It is loopback or link-local, and the site has not listed it."""


def _parsed(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host.strip("[]").partition("%")[0])
        return getattr(address, "ipv4_mapped", None) or address
    return None


def check_address(host: str, listed: Iterable[str]) -> None:
    """Raise `ForbiddenAddress` for a forbidden address. A name passes, as nothing is looked up.

    Of the hosts that are `listed`, only addresses and `localhost` count, and no pattern does.
    """
    # Linux takes the unspecified address for loopback.
    if not ((ip := _parsed(host)) and (ip.is_loopback or ip.is_link_local or ip.is_unspecified)):
        return
    entries = (each for name in listed for each in (_LOCALHOST if name == "localhost" else [name]))
    if ip not in map(_parsed, entries):
        kind = "link-local" if ip.is_link_local else "loopback"
        raise ForbiddenAddress(f"{ip} is a {kind} address, which the site has not listed")


def allowed_addresses(host: str, listed: Iterable[str]) -> list[str]:
    """Look a name up, and check all of its addresses. Connect to these, and not to the name, which
    may mean another by then."""
    found = [str(each[4][0]) for each in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    listed = list(listed)
    for address in found:
        check_address(address, listed)
    return found
