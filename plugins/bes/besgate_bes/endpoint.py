"""HTTP to the far side, under one credential."""

import base64
import contextlib
import http.client
import ssl
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import urlsplit

from attrs import frozen

from besgate.backend import BackendError, Deferred, Unavailable
from besgate.model import ConfigError, check_trusted
from besgate_bes.settings import BesSettings, RemoteCredential


class CredentialUnusable(Deferred):
    """The credential cannot be used just now. That is for the site to mend, so its jobs wait."""


@frozen
class HttpEndpoint:
    settings: BesSettings
    credential: RemoteCredential
    on_behalf_of: str | None = None

    @property
    def secret(self) -> str | None:
        if (path := self.credential.secret_file) is None:
            return None
        _check(path)
        try:
            secret = path.read_text(encoding="utf-8-sig").strip()
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", "it is not UTF-8 text; save the file as UTF-8")
            raise CredentialUnusable(f"cannot read the credential {path}: {cause}") from None
        # Or an error would repeat it.
        if not (secret and secret.isprintable() and (self.credential.user or secret.isascii())):
            raise CredentialUnusable(
                f"the credential {path} does not hold just a token or a password"
            )
        return secret

    @property
    def authorization(self) -> dict[str, str]:
        """As HTTP has it."""
        headers = {"Besgate-On-Behalf-Of": self.on_behalf_of} if self.on_behalf_of else {}
        if (secret := self.secret) is None:
            return headers
        if self.credential.user:
            pair = base64.b64encode(f"{self.credential.user}:{secret}".encode()).decode()
            return headers | {"Authorization": f"Basic {pair}"}
        return headers | {"Authorization": f"Bearer {secret}"}

    @contextlib.contextmanager
    def request(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        """Raises `Unavailable` only if nothing was sent."""
        with contextlib.closing(self._connect()) as connection:
            try:
                connection.request(method, target, body, headers)
                with connection.getresponse() as response:
                    yield response
            except (OSError, http.client.HTTPException) as error:
                raise BackendError(f"no whole answer from {self.settings.url}: {error!r}") from None

    def _connect(self) -> http.client.HTTPConnection:
        url, timeout = urlsplit(self.settings.url), self.settings.timeout
        connection = (
            http.client.HTTPSConnection(url.netloc, timeout=timeout, context=self._tls())
            if url.scheme == "https"
            else http.client.HTTPConnection(url.netloc, timeout=timeout)
        )
        try:
            connection.connect()
        except OSError as error:
            connection.close()
            cause = error.strerror or error
            raise Unavailable(f"cannot reach {self.settings.url}: {cause}") from None
        return connection

    def _tls(self) -> ssl.SSLContext:
        _check(self.settings.ca, self.credential.certificate, self.credential.key)
        try:
            context = ssl.create_default_context(cafile=self.settings.ca)
            if self.credential.certificate:
                context.load_cert_chain(self.credential.certificate, self.credential.key, "")
        except OSError as error:
            raise CredentialUnusable(f"cannot load the ca, certificate or key: {error}") from None
        return context


def _check(*paths: Path | None) -> None:
    try:
        for path in filter(None, paths):
            check_trusted(path)
    except ConfigError as error:
        raise CredentialUnusable(str(error)) from None
