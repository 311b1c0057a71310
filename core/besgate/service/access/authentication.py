"""Putting a credential to the site's authenticators, and slowing those who guess."""

import asyncio
import contextlib
import ipaddress
import pwd
import weakref
from collections.abc import Callable, Sequence

import attrs

from besgate.hookspecs import Authenticator, Credential, Identity
from besgate.model import DeviceFlow, NotAuthenticated, OverLimit, ServiceUnavailable, printable
from besgate.service.access.authorize import Rate
from besgate.service.access.callers import Audit
from besgate.service.access.tokens import TokenHolder

_MAX_NAME = 1024
_NO_CREDENTIAL = Credential()


class Authentication:
    def __init__(
        self, authenticators: Sequence[Authenticator], audit: Audit, failures_per_minute: int
    ) -> None:
        self._exact = [each for each in authenticators if not each.checks_passwords]
        self._guessable = [each for each in authenticators if each.checks_passwords]
        self._audit, self._failures = audit, Rate(failures_per_minute, 60)
        self._turns = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self.is_revoked: Callable[[str], bool] = lambda certificate: False

    async def device_flows(self) -> list[DeviceFlow]:
        """The flows of those providers that answer. It raises only if none does."""
        flows, outage = list[DeviceFlow](), None
        for authenticator in self._exact:
            try:
                flows += filter(None, [await authenticator.device_flow()])
            except ServiceUnavailable as error:
                outage = error
        if outage and not flows:
            raise outage
        return flows

    async def identify(self, credential: Credential, address: str) -> Identity:
        """Only passwords can be guessed, so no failures hold up a valid token or certificate."""
        if credential == _NO_CREDENTIAL:
            raise NotAuthenticated(
                "a credential is needed, such as the token that `besgate login` gets"
            )
        try:
            if identity := await _first_answer(self._exact, credential):
                if self.is_revoked(str(identity.claims.get("certificate"))):
                    raise NotAuthenticated("the certificate that you logged in with is revoked")
                return identity
            if credential.user is None or not self._guessable:
                raise NotAuthenticated(_not_valid(credential))
        except NotAuthenticated as failure:
            refusal = f"too many logins have failed from {address}; this one did as {failure}"
            self._failures.take(("exact", _source(address)), refusal)
            self._audit.record("failed login", address=address, reason=str(failure))
            raise
        return await self._check_password(credential, credential.user, address)

    async def _check_password(self, credential: Credential, user: str, address: str) -> Identity:
        keys = ("from", _source(address)), ("as", name := user[:_MAX_NAME].lower())
        # One at a time, or a burst of guesses would all be under way before the first had failed.
        async with self._turns.setdefault(name, asyncio.Lock()):
            if wait := max(map(self._failures.wait, keys)):
                message = f"too many passwords have failed from {address}, or for this user name"
                raise OverLimit(message, retry_after=wait)
            for key in keys:  # in advance, as guesses at other names go on meanwhile
                self._failures.charge(key)
            try:
                if identity := await _first_answer(self._guessable, credential):
                    for key in keys:
                        self._failures.refund(key)
                    return identity
                raise NotAuthenticated(_not_valid(credential))
            except NotAuthenticated as failure:
                account = await asyncio.to_thread(_if_an_account, user)
                self._audit.record(
                    "failed login", address=address, account=account, reason=str(failure)
                )
                raise


async def _first_answer(
    authenticators: Sequence[Authenticator], credential: Credential
) -> Identity | None:
    for authenticator in authenticators:
        identity = await authenticator.authenticate(credential)
        if isinstance(identity, TokenHolder):
            return identity
        if identity:
            name = identity.name
            if name != printable(name) or not 0 < len(name.encode()) <= _MAX_NAME:
                raise NotAuthenticated("the identity's name is empty, too long or not printable")
            return attrs.evolve(identity, name=f"{authenticator.name}:{name}")
    return None


def _not_valid(credential: Credential) -> str:
    if credential.secret is None:
        kind = "a client certificate" if credential.certificate else "its Unix socket alone"
        return f"this service takes no login by {kind}"
    return f"the {'token' if credential.user is None else 'user name or password'} is not valid"


def _source(address: str) -> str:
    """What failures are counted by. Whoever has one IPv6 address has its whole /64."""
    with contextlib.suppress(ValueError):
        return str(ipaddress.IPv6Network((address, 64), strict=False))
    return address


def _if_an_account(name: str) -> str | None:
    """Only an account's name is logged: any other may be a password, typed in the wrong field."""
    with contextlib.suppress(KeyError, ValueError):
        return pwd.getpwnam(name).pw_name
    return None
