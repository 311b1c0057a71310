"""Issuing, listing and revoking the service's own tokens. The store keeps only their hashes."""

import asyncio
import secrets
import time
from typing import Any

import attrs
import msgspec

from besgate.config import Config
from besgate.model import InvalidRequest, NotAuthorized, Permission, Role, Token
from besgate.model.access import TokenRequest
from besgate.model.codec import format_duration
from besgate.service.access.authorize import TOKEN_PREFIX, token_hash
from besgate.service.access.callers import Audit, Caller
from besgate.store import Store, TokenRecord

MAX_TOKENS = 100
"""The most that one identity may hold."""


def new_token(**fields: Any) -> tuple[TokenRecord, str]:
    """The record to store, and the secret to hand out."""
    secret = TOKEN_PREFIX + secrets.token_urlsafe(32)
    return TokenRecord(id=secrets.token_hex(6), hash=token_hash(secret), **fields), secret


class TokenIssuer:
    def __init__(self, config: Config, store: Store, audit: Audit) -> None:
        self._tokens, self._audit = store.tokens, audit
        self._longest = config.limits.token_lifetime
        self._enabled = "token" in config.server.authenticators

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
    fields = attrs.asdict(token) | {"user": token.identity, "secret": secret}
    return msgspec.convert(fields, Token, strict=False)  # which takes only those that it has
