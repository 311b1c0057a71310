"""What an administrator does on the service's machine: adding, removing and barring users."""

import math
import re
import time
from collections.abc import Iterable

from besgate.model import Equals, InvalidRequest, Role, codec
from besgate.model.access import TokenRequest
from besgate.service.access.authorize import token_hash
from besgate.service.access.callers import Audit
from besgate.service.access.tokens import new_token
from besgate.store import Store, User

# No colon and no space, which is what keeps them apart from all other identities.
_USER_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@+-]{0,127}")


class UserRegistry:
    def __init__(self, store: Store, audit: Audit, by: str | None = None) -> None:
        self._store, self._users, self._audit, self._by = store, store.users, audit, by

    def add(
        self,
        name: str,
        account: str | None,
        role: Role,
        wanted: TokenRequest | None = None,
        *,
        replace: bool = False,
    ) -> str:
        """The new user's token, which cannot be had again."""
        if not _USER_NAME.fullmatch(name):
            raise InvalidRequest(f"{name!r} is not a user name of letters, digits and _.@+-")
        earlier = self._store.search.newest([[Equals("owner", name)]], 1)
        if earlier and earlier[0].account != account and not replace:
            raise InvalidRequest(
                f"an earlier user {name!r} has jobs under the account {earlier[0].account}, and "
                "the new one would get them; choose another name"
            )
        now, wanted = time.time(), wanted or TokenRequest()
        token, secret = new_token(
            identity=name,
            account=account,
            role=role,
            read_only=wanted.read_only,
            metrics=wanted.metrics,
            templates=wanted.templates,
            created_at=now,
            expires_at=wanted.lifetime and now + wanted.lifetime,
        )
        user = User(name=name, account=account, role=role, created_at=now)
        if not self._users.add(user, token, replace=replace):
            raise InvalidRequest(f"the user {name!r} exists; for a new token, remove and add again")
        self._record("add user", name, account=account, role=role, issued=token.id)
        return secret

    def has_token(self, secret: str, name: str, account: str) -> bool:
        token = self._store.tokens.by_hash(token_hash(secret))
        return token is not None and (token.identity, token.account) == (name, account)

    def remove(self, name: str) -> None:
        if not self._users.remove(name):
            hint = codec.suggest(name, (user.name for user in self.all()))
            raise InvalidRequest(f"there is no user {name!r}; {hint}")
        self._record("remove user", name)

    def all(self) -> list[User]:
        return self._users.all()

    def bars(self) -> list[str]:
        return sorted(self._users.bars())

    def is_known(self, name: str) -> bool:
        """As the holder of a token, or the owner of a job."""
        owned = self._store.search.newest_ids([[Equals("owner", name)]], 1)
        return bool(owned or self._store.tokens.of(name))

    def bar(self, name: str) -> None:
        if not name:
            raise InvalidRequest("the name to bar is empty")
        self._users.set_barred(name, True)
        self._record("bar", name)

    def unfinished_jobs(self, names: Iterable[str]) -> list[int]:
        return self._users.unfinished_jobs(set(names), math.inf)

    def offboard(self, name: str) -> None:
        self._users.offboard(name)
        self._record("offboard", name)

    def is_leaving(self) -> bool:
        """Whether the service has yet to finish an `offboard`."""
        return bool(self._users.removals())

    def bind(self, account: str, uid: int) -> None:
        self._users.bind(account, uid)

    def unbar(self, name: str) -> None:
        if name not in (bars := self.bars()):
            raise InvalidRequest(f"{name!r} is not barred; {codec.suggest(name, bars)}")
        self._users.set_barred(name, False)
        self._record("unbar", name)

    def _record(self, action: str, name: str, **facts: object) -> None:
        self._audit.record(action, user=self._by, name=name, **facts)
