"""The service's own tokens: checking, issuing and revoking them. The store keeps only hashes."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any

from attrs import field, frozen

from besgate.hookspecs import Authenticator, Credential, Identity
from besgate.model import InvalidRequest, NotAuthenticated, NotAuthorized, Permission, Role, Token
from besgate.model.access import TokenRequest
from besgate.model.codec import format_duration
from besgate.service.access.callers import Audit, Caller
from besgate.store import Store, TokenRecord

MAX_TOKENS = 100
"""The most that one identity may hold."""

_PREFIX = "bgt_"


def _hash(secret: str) -> str:
    # 256 random bits cannot be guessed, so a slow password hash would add only its cost.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def new_token(**fields: Any) -> tuple[TokenRecord, str]:
    """The record to store, and the secret to hand out."""
    secret = _PREFIX + secrets.token_urlsafe(32)
    return TokenRecord(id=secrets.token_hex(6), hash=_hash(secret), **fields), secret


def find_token(store: Store, secret: str) -> TokenRecord | None:
    return store.tokens.by_hash(_hash(secret))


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

    async def authenticate(self, credential: Credential) -> Identity | None:
        if not (credential.secret and credential.secret.startswith(_PREFIX)):
            return None
        token = find_token(self._store, credential.secret)
        realm, _, name = token.identity.partition(":") if token else ("", "", "")
        if token is None or credential.user not in (None, token.identity, name or realm):
            what = "token" if credential.user is None else "user name or password"
            raise NotAuthenticated(f"the {what} is not valid")
        if token.expires_at is not None and token.expires_at <= time.time():
            raise NotAuthenticated("the token has expired; `besgate login` gets another")
        if name and realm not in self._enabled:
            raise NotAuthenticated(f"the token came from a login by {realm}, which is now off")
        return holder_of(token)


class TokenIssuer:
    def __init__(self, store: Store, audit: Audit, longest: float, enabled: bool) -> None:
        self._tokens, self._audit = store.tokens, audit
        self._longest, self._enabled = longest, enabled

    async def issue(self, caller: Caller, request: TokenRequest) -> Token:
        _require_own_credential(caller)
        if not self._enabled:
            raise NotAuthorized("this service's authenticators do not include tokens")
        if caller.is_limited:
            raise NotAuthorized("a limited token cannot get another")
        if (request.lifetime or 0) > self._longest:
            message = f"a token's lifetime is at most {format_duration(self._longest)} here"
            raise InvalidRequest(message, ["lifetime"])
        now, parent = time.time(), caller.token
        end = now + (request.lifetime or self._longest)
        token, secret = new_token(
            identity=caller.identity.name,
            account=caller.identity.account,
            claims=caller.identity.claims,
            role=parent.role if parent else Role.USER,  # the map's is looked up each time
            parent=parent and parent.id,
            label=request.label,
            read_only=request.read_only,
            metrics=request.metrics,
            templates=request.templates,
            created_at=now,
            expires_at=min(end, parent.expires_at or end) if parent else end,
        )
        if not await asyncio.to_thread(self._tokens.add, token, MAX_TOKENS):
            raise NotAuthorized(f"you have {MAX_TOKENS} tokens, which is the limit; revoke one")
        self._audit.record("issue token", caller, issued=token.id)
        return _shown(token, secret)

    def all(self, caller: Caller) -> list[Token]:
        """Their own. An administrator gets everyone's, and a limited token only itself."""
        _require_own_credential(caller)
        if caller.token and caller.is_limited:
            return [_shown(caller.token)]
        tokens = self._tokens.of(None if caller.role is Role.ADMIN else caller.identity.name)
        now = time.time()
        return [_shown(t) for t in tokens if t.expires_at is None or t.expires_at > now]

    async def revoke(self, caller: Caller, token_id: str) -> Token:
        if caller.is_limited and caller.token and caller.token.id != token_id:
            raise NotAuthorized("a limited token can revoke only itself")
        if not (token := next((t for t in self.all(caller) if t.id == token_id), None)):
            # The message leaves the id out, as what was given may be the secret itself.
            raise InvalidRequest("you have no token with that id; `besgate token list` has the ids")
        if token.user != caller.identity.name:
            caller.require(Permission.MANAGE, "revoke another's token")
        await asyncio.to_thread(self._tokens.remove, token.id)
        self._audit.record("revoke token", caller, revoked=token.id)
        return token


def _require_own_credential(caller: Caller) -> None:
    if caller.plugin:
        raise NotAuthorized("a plugin's task cannot manage tokens")
    if caller.on_behalf_of:
        raise NotAuthorized("a portal cannot manage tokens on another's behalf")


def _shown(token: TokenRecord, secret: str | None = None) -> Token:
    return Token(
        id=token.id,
        user=token.identity,
        label=token.label,
        read_only=token.read_only,
        metrics=token.metrics,
        templates=token.templates,
        created_at=datetime.fromtimestamp(token.created_at, UTC),
        expires_at=datetime.fromtimestamp(token.expires_at, UTC) if token.expires_at else None,
        secret=secret,
    )
