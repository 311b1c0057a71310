"""The three ways to a service: plain TCP, TLS, and a Unix socket."""

import http.client
import socket
import ssl
from functools import cached_property
from urllib.parse import urlsplit

from besgate.client.settings import Address
from besgate.model import ConfigError

UNIX = "unix:"


class _UnixConnection(http.client.HTTPConnection):
    def __init__(self, path: str, timeout: float) -> None:
        super().__init__("localhost", timeout=timeout)
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(self._path)


class Connector:
    def __init__(self, address: Address, timeout: float) -> None:
        self._address, self._timeout = address, timeout
        self.url = address.url.strip().rstrip("/")
        try:
            self._parts = urlsplit(
                "http://localhost" if self.url.startswith("unix:/") else self.url
            )
            valid = self._parts.scheme in ("http", "https") and self._parts.port != 0
            self._parts.path.encode("ascii")
        except ValueError:
            valid = False
        if not valid or not self._parts.hostname or self._parts.username:
            raise ConfigError(
                "the service's URL must have the form https://HOST:PORT, http://… or unix:/PATH"
            )
        self.prefix = self._parts.path
        self.shows_certificate = self._parts.scheme == "https" and address.certificate is not None

    def new(self) -> http.client.HTTPConnection:
        if self.url.startswith(UNIX):
            return _UnixConnection(self.url.removeprefix(UNIX), self._timeout)
        if self._parts.scheme == "http":
            return http.client.HTTPConnection(self._parts.netloc, timeout=self._timeout)
        return http.client.HTTPSConnection(
            self._parts.netloc, timeout=self._timeout, context=self._tls
        )

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        address = self._address
        bare = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context = trusting(bare, address) if address.ca else ssl.create_default_context()
        if address.certificate:
            try:
                context.load_cert_chain(address.certificate, address.key)
            except OSError as error:
                key = address.key or address.certificate
                message = f"cannot use the certificate {address.certificate} with the key in {key}"
                raise ConfigError(f"{message}: {error.strerror}") from None
        return context


def trusting(context: ssl.SSLContext, address: Address) -> ssl.SSLContext:
    """With the authorities in the address's `ca`, a file or a directory."""
    try:
        if address.ca:
            places = (None, address.ca) if address.ca.is_dir() else (address.ca, None)
            context.load_verify_locations(*places)
    except OSError as error:
        raise ConfigError(f"cannot read authorities from {address.ca}: {error.strerror}") from None
    return context
