"""Checking each connection that a transfer makes, whichever library makes it."""

import contextlib
import socket
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies

from besgate.hookspecs import allowed_addresses

# For the whole process, as libraries connect from threads of their own. It has only one transfer.
_listed: list[Sequence[str]] = []


@contextlib.contextmanager
def guarded(listed: Sequence[str]) -> Iterator[None]:
    _install()
    _listed.append(listed)
    try:
        yield
    finally:
        _listed.pop()


@cache
def _install() -> None:
    proxies = set[tuple[str, int]]()  # which the site has chosen, wherever they are
    for proxy in filter(None, map(getproxies().get, ("http", "https"))):
        with contextlib.suppress(OSError, ValueError):
            url = urlsplit(proxy if "://" in proxy else f"//{proxy}")
            found = socket.getaddrinfo(url.hostname, url.port or 80)
            proxies.update((str(each[4][0]), int(each[4][1])) for each in found)

    def check(event: str, arguments: tuple[Any, ...]) -> None:
        is_guarded = event == "socket.connect" and _listed and isinstance(arguments[1], tuple)
        if is_guarded and arguments[1][:2] not in proxies:
            allowed_addresses(arguments[1][0], _listed[-1])

    sys.addaudithook(check)
