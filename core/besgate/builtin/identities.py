"""The identities that a connection itself proves: by a certificate, or by a Unix socket."""

import asyncio
import pwd
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING

from besgate.hookspecs import Authenticator, Credential, Identity, hookimpl
from besgate.model import NotAuthenticated

if TYPE_CHECKING:
    from cryptography import x509

# Where OpenSSL's names differ from those of RFC 4514, or that has none.
_ATTRIBUTES = {
    "1.2.840.113549.1.9.1": "emailAddress",
    "2.5.4.4": "SN",
    "2.5.4.5": "serialNumber",
    "2.5.4.9": "street",
    "2.5.4.12": "title",
    "2.5.4.17": "postalCode",
    "2.5.4.42": "GN",
}
# What could make one value read as two. The slash in `CN=host/node1` cannot.
_AMBIGUOUS = re.compile(r"[\x00-\x1f\x7f\\]|[/+](?=[\w.]+=)")


class Certificates(Authenticator):
    name = "x509"

    async def authenticate(self, credential: Credential) -> Identity | None:
        if credential.certificate is None:
            return None
        identity, expiry = _read(credential.certificate)
        if datetime.now(UTC) > expiry:  # a connection can outlast it
            raise NotAuthenticated(f"the client certificate expired at {expiry.isoformat()}")
        return identity


@lru_cache(maxsize=1024)
def _read(der: bytes) -> tuple[Identity, datetime]:
    from cryptography import x509  # most services never need it, and every start would wait

    try:
        certificate = x509.load_der_x509_certificate(der)
        subject, issuer = _one_line(certificate.subject), _one_line(certificate.issuer)
    except ValueError:
        raise NotAuthenticated("the client certificate cannot be read") from None
    if not subject:
        raise NotAuthenticated("the client certificate has no subject")
    own = certificate_id(certificate.issuer, certificate.serial_number)
    claims = {"issuer": issuer, "certificate": own}
    return Identity(subject, claims=claims), certificate.not_valid_after_utc


def certificate_id(issuer: "x509.Name", serial: int) -> str:
    """What a revocation list knows it by. A token keeps it, and so is revoked with it."""
    return f"{serial:X} of {_one_line(issuer).lower()}"


@lru_cache(maxsize=1024)
def _one_line(name: "x509.Name") -> str:
    """A name as a grid-mapfile has it: `/O=Lab/CN=Ann`."""

    def text(attribute: "x509.NameAttribute[str | bytes]") -> str:
        value = attribute.value if isinstance(attribute.value, str) else attribute.value.hex()
        key = _ATTRIBUTES.get(attribute.oid.dotted_string, attribute.rfc4514_attribute_name)
        return key + "=" + _AMBIGUOUS.sub(lambda odd: f"\\x{ord(odd[0]):02X}", value)

    return "".join("/" + "+".join(map(text, part)) for part in name.rdns)


class UnixPeers(Authenticator):
    name = "unix"

    async def authenticate(self, credential: Credential) -> Identity | None:
        if credential.peer_uid is None:
            return None
        try:
            account = (await asyncio.to_thread(pwd.getpwuid, credential.peer_uid)).pw_name
        except KeyError:
            raise NotAuthenticated(f"no account has the uid {credential.peer_uid}") from None
        return Identity(account, account=account)


@hookimpl
def besgate_authenticators() -> Iterator[Authenticator]:
    yield Certificates()
    yield UnixPeers()
