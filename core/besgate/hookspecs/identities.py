"""From what a request presents to who sent it, and on to the accounts that they may use."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import field, frozen

from besgate.model import DeviceFlow, Role


@frozen(kw_only=True)
class Credential:
    """What a request presents. If it has a secret, it has nothing else but the `user`."""

    secret: str | None = field(default=None, repr=False)
    """A bearer token, or with `user` a password."""
    user: str | None = field(default=None, repr=False)
    """The name that came with a password."""
    certificate: bytes | None = None
    """The client's certificate, in DER. It has been verified by the site's `client_ca`, or by its
    proxy."""
    peer_uid: int | None = None
    """The user id of the process at the other end of the Unix socket."""


@frozen
class Identity:
    """Who sent a request."""

    name: str
    """Unique among one authenticator's identities. The service puts that one's name before it, as
    in `x509:/O=Lab/CN=Ann`."""
    account: str | None = field(default=None, kw_only=True)
    """A Unix account that the credential itself proves."""
    claims: Mapping[str, Any] = field(factory=dict, kw_only=True)
    """Plain JSON data for `besgate_map`. A token that is issued to this identity keeps it."""


class Authenticator(ABC):
    """A way to prove an identity. It is used if `server.authenticators` has its name."""

    name: str
    """Made of lower-case letters, digits, `_` and `-`."""
    checks_passwords: bool = False
    """If so, it is asked last, and only as often as the limit on failed logins allows."""

    @abstractmethod
    async def authenticate(self, credential: Credential) -> Identity | None:
        """Return the identity that the credential proves. Return None to leave it to the other
        authenticators, or raise `NotAuthenticated` to refuse it.

        Called on the event loop for every request, so what may block goes in a thread. An error's
        text reaches the client and the audit log, and must hold no part of the credential.
        """

    async def device_flow(self) -> DeviceFlow | None:
        """What `besgate login` needs to get a credential for this, if there is such a way."""
        return None


@frozen(kw_only=True)
class Grant:
    """What `besgate_map` gives an identity. All of an identity's grants add up."""

    accounts: Sequence[str] = ()
    """The Unix accounts that its jobs may run as. The first of the first grant that has any is the
    default."""
    shell_accounts: Sequence[str] = ()
    """Those on which it has a shell of its own, whatever their names."""
    role: Role = Role.USER
    portal: bool = False
    """Whether it may act on behalf of users whom it names."""
    owner: str | None = None
    """The name to own its jobs under, so that one person's identities can share them."""
