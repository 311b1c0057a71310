"""Which certificates the site's revocation lists name, by the ids that `Certificates` gives."""

import contextlib
import re
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cryptography import x509

from besgate.builtin.identities import certificate_id
from besgate.model import ConfigError

_PEM = re.compile(rb"-----BEGIN X509 CRL-----.*?(?:-----END X509 CRL-----|\Z)", re.DOTALL)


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
