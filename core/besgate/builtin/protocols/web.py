"""HTTP: GET, an index page for a directory, and PUT with WebDAV's MKCOL."""

import base64
import http.client
import re
import ssl
import time
from collections.abc import Iterator
from email.utils import mktime_tz, parsedate_tz
from html.parser import HTMLParser
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

from besgate.hookspecs import IsDirectory, NoSuchFile, Remote, StagingSession, TransferError

_AGENT = f"besgate/{version('besgate')}"
_PIECE = 1024 * 1024
_MAX_REDIRECTS = 10
_MAX_INDEX = 64 * 1024 * 1024
_REDIRECTS = (301, 302, 303, 307, 308)
_TRANSIENT = (202, 408, 425, 429, 500, 502, 503, 504)
_NO_PARENT = (403, 404, 409, 500)  # WebDAV says 409, and nginx 500

_Origin = tuple[str, str | None, int]


def _origin(url: SplitResult) -> _Origin:
    return url.scheme, url.hostname, url.port or (443 if url.scheme == "https" else 80)


def _seconds(retry_after: str) -> float:
    """The header has seconds or a date."""
    if date := parsedate_tz(retry_after):
        return mktime_tz(date) - time.time()
    return float(retry_after) if retry_after.strip().isdecimal() else 0


def _basic(user: str, password: str | None) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password or ''}".encode()).decode()


def _proxy_for(origin: _Origin) -> tuple[SplitResult | None, dict[str, str]]:
    """The proxy that the variables name, if any, and the headers for it."""
    scheme, host, port = origin
    if not (named := getproxies().get(scheme)) or proxy_bypass(f"{host}:{port}"):
        return None, {}
    if (proxy := urlsplit(named if "://" in named else f"http://{named}")).scheme != "http":
        raise TransferError(f"{scheme}_proxy must have the form http://HOST:PORT")
    login = proxy.username and _basic(unquote(proxy.username), unquote(proxy.password or ""))
    return proxy, {"Proxy-Authorization": login} if login else {}


class WebSession(StagingSession):
    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._connections: dict[_Origin, http.client.HTTPConnection] = {}
        self._buffer = memoryview(bytearray(_PIECE))
        credential, self._authorization = remote.credential, {}
        if credential.token:
            self._authorization = {"Authorization": f"Bearer {credential.token.strip()}"}
        elif credential.user:
            self._authorization = {"Authorization": _basic(credential.user, credential.password)}

    def fetch(self, path: str, into: Path) -> None:
        response, reached = self._request("GET", path)
        self._check(response)
        if self.decoded(reached.path) == self.decoded(f"{path}/"):
            response.read(_MAX_INDEX)
            raise IsDirectory
        with into.open("wb") as file:
            try:
                while size := response.readinto(self._buffer):
                    file.write(self._buffer[:size])
            except http.client.IncompleteRead:
                raise TransferError("the server stopped before the end", transient=True) from None
        if response.length:  # reading takes a connection that closes early for the end
            raise TransferError(
                f"the server stopped {response.length:,} bytes short", transient=True
            )

    def put(self, file: Path, path: str) -> None:
        response, _ = self._request("PUT", path, file)
        if response.status in _NO_PARENT:
            response.read(_MAX_INDEX)
            parts = path.split("/")
            for depth in range(2, len(parts)):
                self._request("MKCOL", "/".join(parts[:depth]) + "/")[0].read(_MAX_INDEX)
            response, _ = self._request("PUT", path, file)
        self._check(response, is_put=True)
        response.read(_MAX_INDEX)

    def exists(self, path: str) -> bool:
        response, _ = self._request("HEAD", path)
        try:
            self._check(response)
        except NoSuchFile:
            return False
        response.read()
        return True

    def names(self, path: str) -> Iterator[str]:
        response, reached = self._request("GET", path.removesuffix("/") + "/")
        self._check(response)
        if "html" not in response.getheader("content-type", ""):
            raise TransferError("the server gives no index page for that directory")
        links = _Links()
        links.feed(response.read(_MAX_INDEX).decode(errors="replace"))
        if response.length or not response.isclosed():
            raise TransferError("the index page is cut short, or too long", transient=True)
        for link in (urlsplit(urljoin(reached.geturl(), href)) for href in links.found):
            parent, _, name = link.path.removesuffix("/").rpartition("/")
            here = self.decoded(f"{parent}/") == self.decoded(reached.path)
            if here and name and link.netloc == reached.netloc:
                yield self.decoded(name)

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()

    def _check(self, response: http.client.HTTPResponse, *, is_put: bool = False) -> None:
        """For a PUT any success will do. Others, such as 202 or 206, do not have the whole file."""
        if response.status in (200, 203) or (is_put and response.status < 300):
            return
        response.read(_MAX_INDEX)
        said = f"the server says {response.status} {response.reason}"
        if response.status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
            raise NoSuchFile(said)
        wait = _seconds(response.getheader("retry-after", ""))
        raise TransferError(said, transient=response.status in _TRANSIENT, retry_after=wait)

    def _request(
        self, method: str, path: str, file: Path | None = None
    ) -> tuple[http.client.HTTPResponse, SplitResult]:
        url = self._remote.url._replace(path=path)
        for _ in range(_MAX_REDIRECTS):
            response = self._send(method, url, file)
            location = response.getheader("location")
            # After a 303 a PUT would have to become a GET, and nothing would have been put.
            if (
                response.status not in _REDIRECTS
                or not location
                or (file and response.status == 303)
            ):
                return response, url
            response.read(_MAX_INDEX)
            earlier, url = url, urlsplit(urljoin(url.geturl(), location))
            if url.scheme not in ("https", earlier.scheme):
                raise TransferError(f"the server redirects from {earlier.scheme} to {url.scheme}")
            self._remote.check_host(url.hostname)
        raise TransferError("the server redirects in a circle")

    def _send(self, method: str, url: SplitResult, file: Path | None) -> http.client.HTTPResponse:
        origin = _origin(url)
        headers = {**self._authorization} if origin == _origin(self._remote.url) else {}
        target = quote(
            url.path + (f"?{url.query}" if url.query else ""), safe="%/:=&?~+!$,;'@()*[]"
        )
        headers["User-Agent"] = _AGENT
        proxy, for_proxy = _proxy_for(origin)
        if proxy and url.scheme == "http":
            target, headers = (
                f"http://{url.netloc.rpartition('@')[2]}{target or '/'}",
                headers | for_proxy,
            )
        connection = self._connections.get(origin) or self._connect(origin, proxy, for_proxy)
        reused = connection.sock is not None
        if proxy and not reused:
            _open_through(connection, proxy)
        try:
            try:
                if file:
                    with file.open("rb") as body:
                        size = {"Content-Length": str(file.stat().st_size)}
                        connection.request(method, target, body, headers | size)
                else:
                    connection.request(method, target or "/", headers=headers)
            except (BrokenPipeError, ConnectionResetError, ssl.SSLEOFError):
                if connection.sock is None:
                    raise  # otherwise the server may have refused the body, and said why
            return connection.getresponse()
        except (ConnectionError, http.client.HTTPException) as error:
            connection.close()
            if reused:  # it was closed while it lay idle
                return self._send(method, url, file)
            if isinstance(error, ConnectionError):
                raise
            raise TransferError(f"the answer is not HTTP: {error!r:.80}", transient=True) from None

    def _connect(
        self, origin: _Origin, proxy: SplitResult | None, for_proxy: dict[str, str]
    ) -> http.client.HTTPConnection:
        scheme, (_, host, port) = origin[0], _origin(proxy) if proxy else origin
        timeout = self._remote.timeout
        self._connections[origin] = (
            http.client.HTTPSConnection(
                host or "",
                port,
                timeout=timeout,
                blocksize=_PIECE,
                context=self._remote.tls_context(),
            )
            if scheme == "https"
            else http.client.HTTPConnection(host or "", port, timeout, blocksize=_PIECE)
        )
        if proxy and scheme == "https":
            self._connections[origin].set_tunnel(origin[1] or "", origin[2], for_proxy)
        return self._connections[origin]


def _open_through(connection: http.client.HTTPConnection, proxy: SplitResult) -> None:
    try:
        connection.connect()
    except ssl.SSLError:
        raise  # which is the server's
    except OSError as error:
        connection.close()
        said = f"the proxy {proxy.hostname} failed: {error.strerror or error}"
        raise TransferError(said, transient=not re.search(r"failed: 4\d\d", said)) from None


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (href := dict(attrs).get("href")):
            self.found.append(href)
