"""The service's certificate at start-up and for `doctor`: why clients would refuse it."""

import contextlib
import ipaddress
import logging
from collections.abc import Iterator
from datetime import UTC, datetime
from urllib.parse import urlsplit

from cryptography import x509

from besgate.builtin.revocation import honour_lists
from besgate.config import Config, ServerConfig
from besgate.http.tls import Tls

log = logging.getLogger(__name__)


def open_tls(config: Config) -> Tls | None:
    """It serves despite any fault, as the Unix socket works and a renewal needs no restart."""
    if not config.server.certificate:
        return None

    def warn() -> None:
        for fault in certificate_faults(config.server):
            log.warning("clients will refuse to connect: %s", fault)

    tls = Tls(config.server, config.site_mode, honour_lists)
    tls.on_reload = warn
    warn()
    return tls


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
