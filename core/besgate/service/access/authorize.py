"""The way in for every request: who it is, whom they may run as, and whether they are in bounds."""

import asyncio
import contextlib
import hashlib
import ipaddress
import math
import pwd
import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import attrs
from attrs import field, frozen

from besgate.backend import BackendError
from besgate.config import Config
from besgate.hookspecs import Authenticator, Credential, Grant, Identity
from besgate.model import (
    DeviceFlow,
    InvalidRequest,
    NotAuthenticated,
    NotAuthorized,
    OverLimit,
    Role,
    ServiceUnavailable,
    printable,
)
from besgate.process.channel import Ineligible
from besgate.process.login import Login
from besgate.process.pool import Workers
from besgate.registry import Hooks
from besgate.service.access.callers import Audit, Caller
from besgate.store import VIA, Store, TokenRecord, is_barred

T = TypeVar("T")

TOKEN_PREFIX = "bgt_"

_MAX_NAME = 1024
_NO_CREDENTIAL = Credential()
_PRUNE_AT = 10_000
_BURST_SECONDS = 10
# No space and no colon, so that nothing else can be named as a portal's user is.
_PORTAL_USER = re.compile(r"[\w.@+=|~-]{1,128}", re.ASCII)


def token_hash(secret: str) -> str:
    # 256 random bits cannot be guessed, so a slow password hash would add only its cost.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


@frozen
class TokenHolder(Identity):
    """The identity that a token was issued to. Its name already has its authenticator's prefix."""

    token: TokenRecord = field(kw_only=True)


def holder_of(token: TokenRecord) -> TokenHolder:
    return TokenHolder(token.identity, account=token.account, claims=token.claims, token=token)


class TokenAuthenticator(Authenticator):
    name = "token"

    def __init__(self, store: Store, enabled: Collection[str]) -> None:
        self._store, self._enabled = store, enabled
        self.holders: dict[str, TokenHolder] = {}
        """By the hashes of their tokens. Clear it when any may have been revoked."""

    async def authenticate(self, credential: Credential) -> Identity | None:
        if not (credential.secret and credential.secret.startswith(TOKEN_PREFIX)):
            return None
        if (digest := token_hash(credential.secret)) not in self.holders:
            if (stored := self._store.tokens.by_hash(digest)) is None:
                raise NotAuthenticated(_not_valid(credential))
            self.holders[digest] = holder_of(stored)
        token = self.holders[digest].token
        realm, _, name = token.identity.partition(":")
        if credential.user not in (None, token.identity, name or realm):
            raise NotAuthenticated(_not_valid(credential))
        if token.expires_at is not None and token.expires_at <= time.time():
            raise NotAuthenticated("the token has expired; `besgate login` gets another")
        if name and realm not in self._enabled:
            raise NotAuthenticated(f"the token came from a login by {realm}, which is now off")
        return self.holders[digest]


class Authentication:
    def __init__(
        self, authenticators: Sequence[Authenticator], audit: Audit, failures_per_minute: int
    ) -> None:
        self._exact = [each for each in authenticators if not each.checks_passwords]
        self._guessable = [each for each in authenticators if each.checks_passwords]
        self._audit, self._failures = audit, Rate(failures_per_minute, 60)
        self._turns = WeakValueDictionary[str, asyncio.Lock]()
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


class Rate:
    """Allows each key `count` events in a `period`, all at once or spread out.

    Each event costs its share of the period, and the time that passes pays it off.
    """

    def __init__(self, count: float, period: float) -> None:
        self._cost, self._credit = period / count, max(period - period / count, 0)
        self._paid_until: dict[Hashable, float] = {}
        self._prune_at = _PRUNE_AT

    def wait(self, key: Hashable) -> float:
        """The seconds until there is room for one more."""
        return max(self._paid_until.get(key, 0.0) - time.monotonic() - self._credit, 0)

    def charge(self, key: Hashable) -> None:
        now = time.monotonic()
        if len(self._paid_until) > self._prune_at:
            self._paid_until = {k: until for k, until in self._paid_until.items() if until > now}
            self._prune_at = max(2 * len(self._paid_until), _PRUNE_AT)
        self._paid_until[key] = max(self._paid_until.get(key, 0.0), now) + self._cost

    def refund(self, key: Hashable) -> None:
        if key in self._paid_until:
            self._paid_until[key] -= self._cost

    def take(self, key: Hashable, refusal: str) -> None:
        if wait := self.wait(key):
            raise OverLimit(refusal, retry_after=wait)
        self.charge(key)


class ConnectionLimit:
    """A connection counts for the user who last used it, until it closes. Those that begin with
    control are counted apart, so that clients which only wait cannot keep a cancel out."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._claims: dict[Hashable, tuple[str, bool]] = {}
        self._counts: Counter[tuple[str, bool]] = Counter()

    def claim(self, connection: Hashable, user: str, is_control: bool) -> bool:
        """Returns whether it is counted as one for control."""
        if (claim := self._claims.get(connection)) is None or claim[0] != user:
            if self._counts[claim := (user, is_control)] >= self._limit:
                message = f"{user} has {self._limit:,} connections open, which is the limit"
                raise OverLimit(message, retry_after=1)
            self.release(connection)
            self._claims[connection] = claim
            self._counts[claim] += 1
        return claim[1]

    def release(self, connection: Hashable) -> None:
        if (claim := self._claims.pop(connection, None)) is not None:
            self._counts[claim] -= 1
            if not self._counts[claim]:
                del self._counts[claim]


class Turns:
    """Runs work on threads: at most `count` pieces at once, and only one of each user's."""

    def __init__(self, count: int) -> None:
        self._places = asyncio.Semaphore(count)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def in_thread(self, user: str, work: Callable[[], T]) -> T:
        async with self._locks.setdefault(user, asyncio.Lock()), self._places:
            return await asyncio.to_thread(work)


class Authorizer:
    def __init__(
        self, config: Config, store: Store, hooks: Hooks, workers: Workers, audit: Audit
    ) -> None:
        self._users, self._hooks, self._workers, self._audit = store.users, hooks, workers, audit
        self._tokens, self._enabled = store.tokens, set(config.server.authenticators)
        limits, names = config.limits, config.server.authenticators
        self._by_token = TokenAuthenticator(store, names)
        self._bars, self._revision, self._has_just_read = frozenset[str](), -1, False
        authenticators = hooks.authenticators(names, own=self._by_token)
        self.authentication = Authentication(authenticators, audit, limits.failed_logins_per_minute)
        self.connections = ConnectionLimit(limits.connections)
        self._requests = Rate(limits.requests_per_second * _BURST_SECONDS, _BURST_SECONDS)
        self._too_fast = (
            f"you are over the limit of {limits.requests_per_second:g} requests a second"
        )
        self._never_run_jobs = {"root", config.service_user} if config.site_mode else set()
        self._own = {} if config.site_mode else {(own := Login.current()).user: own}
        """Away from a site there is one login, and it cannot change."""

    def _catch_up(self) -> None:
        """One read says whether any process has revoked a token, or changed a bar."""
        if (revision := self._users.revision()) != self._revision:
            self._by_token.holders.clear()
            self._bars, self._revision = self._users.bars(), revision

    async def enter(
        self,
        credential: Credential,
        address: str,
        connection: Hashable,
        on_behalf_of: str | None = None,
        is_control: bool = False,
    ) -> Caller:
        """Make a caller of a credential. The connection counts as theirs until it is released.
        A request that `is_control` cancels jobs, or the like, and has limits of its own."""
        # Callbacks run in order, so any request that finds this set had come before that read.
        if not self._has_just_read:
            self._catch_up()
            self._has_just_read = True
            asyncio.get_running_loop().call_soon(setattr, self, "_has_just_read", False)
        caller, grant = self.map(await self.authentication.identify(credential, address), address)
        try:
            if on_behalf_of is not None and grant.portal:
                caller, grant = await self._on_behalf_of(on_behalf_of, caller, grant)
            if caller.role is not Role.ADMIN:  # who must get in even when the service is busiest
                for_control = self.connections.claim(connection, caller.name, is_control)
                self._requests.take((caller.name, for_control or is_control), self._too_fast)
            if on_behalf_of is not None and not caller.on_behalf_of:
                raise NotAuthorized(f"{caller.name} is not a portal, and acts only for itself")
            await self._give_accounts(caller, grant.accounts)
        except NotAuthorized as refusal:
            self._audit.record("refused", caller, reason=str(refusal))
            raise
        return caller

    async def again(self, stored: Mapping[str, Any], plugin: str) -> Caller:
        """A job's submitter, with what they had then and still have by the map and the bars."""
        self._catch_up()
        identity = Identity(**stored["identity"], claims=stored["claims"])
        if stored["token"]:
            tokens = (each for each in self._tokens.of(identity.name) if each.id == stored["token"])
            if not (token := next(tokens, None)) or (token.expires_at or math.inf) <= time.time():
                raise NotAuthorized("the job's token is revoked, or has expired")
            identity = holder_of(token)
        realm, colon, _ = identity.name.partition(":")
        if {"token" if stored["token"] else realm, realm if colon else "token"} - self._enabled:
            raise NotAuthorized("the job's submitter logged in by a way that is now off")
        if self.authentication.is_revoked(str(identity.claims.get("certificate"))):
            raise NotAuthorized("the certificate of the job's submitter is revoked")
        caller, grant = self.map(identity)
        if user := stored["on_behalf_of"]:
            if not grant.portal:
                raise NotAuthorized(f"{caller.name} is no longer a portal")
            caller, grant = await self._on_behalf_of(user, caller, grant)
        await self._give_accounts(caller, [a for a in grant.accounts if a in stored["accounts"]])
        shells = [each for each in stored["shell_accounts"] if not caller.shares(each)]
        role = min(caller.role, Role(stored["role"]), key=list(Role).index)
        return attrs.evolve(caller, role=role, shell_accounts=shells, plugin=plugin)

    def map(self, identity: Identity, address: str | None = None) -> tuple[Caller, Grant]:
        """Who the site's map says that an identity is. The caller has no accounts yet."""
        token = identity.token if isinstance(identity, TokenHolder) else None
        proven = [identity.account] if identity.account else []
        own = Grant(accounts=proven, role=token.role if token else Role.USER)
        grant = _added_up([own, *self._hooks.map(identity)])
        limited_admin = grant.role is Role.ADMIN and token and token.templates
        caller = Caller(
            name=grant.owner or identity.name,
            role=Role.USER if limited_admin else grant.role,
            identity=identity,
            token=token,
            address=address,
            shell_accounts=grant.accounts if limited_admin else grant.shell_accounts,
        )
        return caller, grant

    async def _on_behalf_of(
        self, user: str, portal: Caller, portals: Grant
    ) -> tuple[Caller, Grant]:
        """A user to whom the map gives no account runs under the portal's."""
        if portals.accounts:  # a portal that is barred, or has expired, brings nobody in
            await self._give_accounts(portal, portals.accounts[:1])
        if not _PORTAL_USER.fullmatch(user):
            raise InvalidRequest(
                "a portal's user has a name of up to 128 letters, digits and _.@+=|~-"
            )
        name = f"{user}{VIA}{portal.identity.name}"
        grant = _added_up(self._hooks.map(Identity(name)))
        if portal.role is Role.OBSERVER:
            raise NotAuthorized(f"{portal.name} is an observer, and may not act for others")
        caller = attrs.evolve(
            portal,
            name=grant.owner or name,
            role=Role.USER,
            on_behalf_of=name,
            accounts={},
            shell_accounts=grant.shell_accounts,
        )
        return caller, grant if grant.accounts else portals

    async def _give_accounts(self, caller: Caller, accounts: Sequence[str]) -> None:
        """Whoever cannot use their first account stays out, whatever others they share."""
        if self._bars and any(is_barred(self._bars, n) for n in (caller.name, caller.proven_name)):
            raise NotAuthorized(f"an administrator has barred {caller.name}")
        if caller.role is not Role.USER:
            accounts = [account for account in accounts if account not in self._never_run_jobs]
        elif not accounts:
            raise NotAuthorized(f"the site maps {caller.name} to no account")
        for account in accounts:
            caller.accounts[account] = await self._login(account)
        if accounts:
            since = caller.login(None).since  # which raises if the first cannot be used
            if caller.token and caller.token.created_at < since and not caller.on_behalf_of:
                raise NotAuthenticated("the token is from before its account got another uid")

    async def _login(self, account: str) -> Login | str:
        """The account's login, or else why it may not be used."""
        if account in self._bars:
            return f"an administrator has barred the account {account}"
        try:
            return self._own.get(account) or await self._workers.login(account)
        except Ineligible as refusal:
            return str(refusal)
        except BackendError as error:
            raise ServiceUnavailable(str(error)) from None


def _added_up(grants: Sequence[Grant]) -> Grant:
    if len(grants) == 1:
        return grants[0]
    return Grant(
        accounts=list(dict.fromkeys(account for grant in grants for account in grant.accounts)),
        shell_accounts=[account for grant in grants for account in grant.shell_accounts],
        role=max((grant.role for grant in grants), key=list(Role).index, default=Role.USER),
        portal=any(grant.portal for grant in grants),
        owner=next((grant.owner for grant in grants if grant.owner), None),
    )
