"""The service's certificate and the clients' authorities, read again when their files change."""

import contextlib
import ipaddress
import logging
import re
import ssl
import stat
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

from cryptography import x509

from besgate.builtin.identities import certificate_id
from besgate.config import ServerConfig
from besgate.model import ConfigError, check_trusted

_PEM = re.compile(rb"-----BEGIN X509 CRL-----.*?(?:-----END X509 CRL-----|\Z)", re.DOTALL)
log = logging.getLogger(__name__)


def certificate_faults(server: ServerConfig) -> Iterator[str]:
    assert server.certificate
    subject = f"the certificate {server.certificate}"
    # OpenSSL reads some that this parser does not, and the file may be changing.
    with contextlib.suppress(OSError, ValueError, x509.InvalidVersion, x509.DuplicateExtension):
        certificate = x509.load_pem_x509_certificate(server.certificate.read_bytes())
        start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
        if (now := datetime.now(UTC)) > end:
            yield f"{subject} expired on {end:%F %T} UTC. Renew it"
        elif now < start:
            yield f"{subject} is not valid until {start:%F %T} UTC. Check the clock"
        # Behind a proxy, the URL may lead to the proxy's certificate instead.
        if not server.proxies and (host := urlsplit(server.url or "").hostname):
            names = _names(certificate)
            if not any(_covers(name, host) for name in names):
                yield (
                    f"{subject} is for {', '.join(names) or 'no host'}, and not for {host}. "
                    "Change it, or `server.url`"
                )


def _names(certificate: x509.Certificate) -> list[str]:
    hosts: list[str] = []
    addresses: list[str] = []
    with contextlib.suppress(x509.ExtensionNotFound):
        others = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        hosts = others.get_values_for_type(x509.DNSName)
        addresses = list(map(str, others.get_values_for_type(x509.IPAddress)))
    common = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    return [*(hosts or (str(name.value) for name in common)), *addresses]


def _covers(name: str, host: str) -> bool:
    with contextlib.suppress(ValueError):
        return name == str(ipaddress.ip_address(host))
    host = host.encode("idna").decode()
    return name.lower() in (host, f"*.{host.partition('.')[2]}")


def honour_lists(context: ssl.SSLContext, authorities: Path) -> set[str]:
    """The `certificate_id` of all that is revoked. A list counts even when it is out of date.

    A certificate that comes through a revoked authority is added when a client shows it.
    """
    files = sorted(authorities.iterdir()) if authorities.is_dir() else [authorities]
    revoked = {
        certificate_id(listing.issuer, entry.serial_number)
        for file in files
        if file.is_file() and not file.name.startswith(".")
        for listing in _lists(file)
        for entry in listing
    }

    class Checking(ssl.SSLObject):
        _sslobj: Any  # its chain is public from Python 3.13 on

        def do_handshake(self) -> None:
            super().do_handshake()
            # A resumed session has no chain, and was checked when it began.
            pems = (
                each.public_bytes().encode() for each in self._sslobj.get_verified_chain() or ()
            )
            chain = map(x509.load_pem_x509_certificate, pems)
            ids = [certificate_id(each.issuer, each.serial_number) for each in chain]
            if not revoked.isdisjoint(ids):
                revoked.add(ids[0])

    if revoked:
        context.sslobject_class = Checking
    return revoked


def _lists(file: Path) -> Iterator[x509.CertificateRevocationList]:
    try:
        content = file.read_bytes()
        yield from map(x509.load_pem_x509_crl, _PEM.findall(content))
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {file} for revocation lists: {error}") from None
    with contextlib.suppress(ValueError):
        yield x509.load_der_x509_crl(content)


class Tls:
    def __init__(self, server: ServerConfig, site_mode: bool) -> None:
        self._server, self._site_mode = server, site_mode
        self._versions = self._current_versions()
        self.context, self.revoked = self._load()

    @property
    def is_stale(self) -> bool:
        return self._versions != self._current_versions()

    def reload(self) -> bool:
        self._versions = self._current_versions()
        try:
            self.context, self.revoked = self._load()
        except ConfigError as error:
            log.error("TLS keeps what it had: %s", error)
            return False
        log.info("TLS has reloaded its certificates")
        self.warn()
        return True

    def warn(self) -> None:
        """It serves all the same, as the Unix socket works and a renewal needs no restart."""

        for fault in certificate_faults(self._server):
            log.warning("clients will refuse to connect: %s", fault)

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

            return context, honour_lists(context, authorities)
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
