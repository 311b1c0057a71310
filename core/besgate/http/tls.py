"""The service's certificate and the clients' authorities, read again when their files change."""

import contextlib
import logging
import ssl
import stat
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from besgate.config import ServerConfig
from besgate.model import ConfigError, check_trusted

log = logging.getLogger(__name__)


class Tls:
    def __init__(
        self,
        server: ServerConfig,
        site_mode: bool,
        honour_lists: Callable[[ssl.SSLContext, Path], set[str]],
    ) -> None:
        """`honour_lists` gives the revoked certificates, by the ids that identities carry."""
        self._server, self._site_mode, self._honour_lists = server, site_mode, honour_lists
        self.on_reload: Callable[[], None] = lambda: None
        self._versions = self._current_versions()
        self.context, self._revoked = self._load()

    @property
    def is_stale(self) -> bool:
        return self._versions != self._current_versions()

    def is_revoked(self, certificate_id: str) -> bool:
        return certificate_id in self._revoked

    def reload(self) -> bool:
        self._versions = self._current_versions()
        try:
            self.context, self._revoked = self._load()
        except ConfigError as error:
            log.error("TLS keeps what it had: %s", error)
            return False
        log.info("TLS has reloaded its certificates")
        self.on_reload()
        return True

    def _current_versions(self) -> list[object]:
        server = self._server
        paths = list(filter(None, (server.certificate, server.key, server.client_ca)))
        with contextlib.suppress(OSError):
            paths += sorted(server.client_ca.iterdir()) if server.client_ca else ()
        return list(map(_version, paths))

    def _load(self) -> tuple[ssl.SSLContext, set[str]]:
        server = self._server
        assert server.certificate
        key = server.key or server.certificate
        for path in filter(None, (server.certificate, key, server.client_ca)):
            _check_readable(path)
            check_trusted(path)
        if self._site_mode and _is_open_to_all(key.resolve()):
            raise ConfigError(f"every user can read the key in {key}; chmod o-r it")

        def passphrase() -> NoReturn:
            raise ConfigError(f"the key in {key} has a passphrase, and must be stored without")

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_RENEGOTIATION
        try:
            context.load_cert_chain(server.certificate, key, passphrase)
        except OSError as error:
            cause = "are no pair" if "MISMATCH" in str(error) else "are not both in PEM"
            raise ConfigError(
                f"the certificate {server.certificate} and key {key} {cause}"
            ) from None
        if authorities := server.client_ca:
            context.verify_mode = ssl.CERT_OPTIONAL
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN if server.check_crls else 0
            try:
                places = (None, authorities) if authorities.is_dir() else (authorities, None)
                context.load_verify_locations(*places)
            except OSError:
                raise ConfigError(f"{authorities} holds no certificates in PEM") from None
            return context, self._honour_lists(context, authorities)
        return context, set()


def _is_open_to_all(path: Path) -> bool:
    reachable = all(parent.stat().st_mode & stat.S_IXOTH for parent in path.parents)
    return reachable and bool(path.stat().st_mode & stat.S_IROTH)


def _version(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def _check_readable(path: Path) -> None:
    try:
        if not path.is_dir():
            path.open("rb").close()
    except OSError as error:
        raise ConfigError(f"the service's account cannot read {path}: {error.strerror}") from None
