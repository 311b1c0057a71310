"""The ways to a service: plain TCP, TLS, a Unix socket, and a tunnel to a personal one."""

import contextlib
import socket
from functools import cached_property
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from besgate.client.settings import PERSONAL, Address
from besgate.model import ConfigError

if TYPE_CHECKING:
    import ssl  # too slow for every command that has no use for it

    from besgate.client.tunnel import Tunnel

UNIX = "unix:"
TUNNELLED = ("ssh:", PERSONAL)

_PROBE_SECONDS = 2
_WRONG_TIME, _WRONG_NAME = (9, 10), (62, 64)  # OpenSSL's X509_V_ERR codes


def dial_unix(path: str, timeout: float) -> socket.socket:
    if not hasattr(socket, "AF_UNIX"):
        raise ConfigError("Python has no Unix sockets on this system")
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(timeout)
        connection.connect(path)
    except OSError:
        connection.close()
        raise
    return connection


class Connector:
    def __init__(self, address: Address, timeout: float) -> None:
        self._address, self._timeout = address, timeout
        self.url = address.url.strip().rstrip("/")
        self.tunnel: Tunnel | None = None
        if self.url.startswith(TUNNELLED):
            from besgate.client import tunnel  # asyncio is too slow for every `besgate status`

            self.tunnel = tunnel.to(self.url)
        try:
            has_no_host = self.tunnel or self.url.startswith("unix:/")
            self._parts = urlsplit("http://localhost" if has_no_host else self.url)
            valid = self._parts.scheme in ("http", "https") and self._parts.port != 0
            self._parts.path.encode("ascii")
            name = self._parts.netloc
            self.host = name if name.isascii() else name.encode("idna").decode()
        except ValueError:
            valid = False
        if not valid or not self._parts.hostname or self._parts.username:
            raise ConfigError(
                "the service's URL must have the form https://HOST:PORT, http://…, ssh://HOST "
                "or unix:/PATH"
            )
        self.prefix = self._parts.path
        self.shows_certificate = self._parts.scheme == "https" and address.certificate is not None

    def connect(self) -> socket.socket:
        if self.tunnel:
            (connection := self.tunnel.dial()).settimeout(self._timeout)
            return connection
        if self.url.startswith(UNIX):
            return dial_unix(self.url.removeprefix(UNIX), self._timeout)
        if self._parts.scheme == "http":
            return self._dial(80, self._timeout)
        import ssl

        try:
            return self._dial(443, self._timeout, self._tls)
        except ssl.SSLCertVerificationError as error:
            raise ConfigError(f"{self.url} has {_distrust(error)}") from None

    def _dial(
        self, usual_port: int, timeout: float, tls: "ssl.SSLContext | None" = None
    ) -> socket.socket:
        host = self._parts.hostname
        connection = socket.create_connection((host, self._parts.port or usual_port), timeout)
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return tls.wrap_socket(connection, server_hostname=host) if tls else connection

    def may_be_refused_certificate(self, error: OSError) -> bool:
        import ssl

        return self.shows_certificate and isinstance(error, ssl.SSLError | ConnectionResetError)

    def refuse_if_tls_is_missing(self) -> None:
        """A TLS port hangs up on plain HTTP, just as a service does that is restarting."""
        if not self.url.lower().startswith("http:"):
            return
        import ssl

        trusting_nobody = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        with contextlib.suppress(OSError):
            try:
                self._dial(80, min(self._timeout, _PROBE_SECONDS), trusting_nobody).close()
            except ssl.SSLCertVerificationError:
                secure = self._parts._replace(scheme="https").geturl()
                raise ConfigError(f"{self.url} expects TLS; use {secure}") from None

    def close(self) -> None:
        if self.tunnel:
            self.tunnel.close()

    @cached_property
    def _tls(self) -> "ssl.SSLContext":
        import ssl

        address = self._address
        bare = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context = trusting(bare, address) if address.ca else ssl.create_default_context()
        if address.certificate:
            try:
                context.load_cert_chain(address.certificate, address.certificate_key)
            except OSError as error:
                key = address.certificate_key or address.certificate
                message = f"cannot use the certificate {address.certificate} with the key in {key}"
                raise ConfigError(f"{message}: {error.strerror}") from None
        return context


def trusting(context: "ssl.SSLContext", address: Address) -> "ssl.SSLContext":
    """With the authorities in the address's `ca`, a file or a directory."""
    try:
        if address.ca:
            places = (None, address.ca) if address.ca.is_dir() else (address.ca, None)
            context.load_verify_locations(*places)
    except OSError as error:
        raise ConfigError(f"cannot read authorities from {address.ca}: {error.strerror}") from None
    return context


def _distrust(error: "ssl.SSLCertVerificationError") -> str:
    if error.verify_code in _WRONG_NAME:
        advice = "Put a name that the certificate has in the URL"
    elif error.verify_code in _WRONG_TIME:
        advice = "Unless your clock is wrong, the service's administrator must renew it"
    else:
        advice = (
            "Name its authority with `besgate login --ca`, with BESGATE_CA beside BESGATE_URL, "
            "or as the client's `ca`"
        )
    return f"a certificate that is not trusted: {error.verify_message.rstrip('.')}. {advice}"
