"""Ending all that a person has: after `besgate user offboard`, or when an account has a new uid."""

import asyncio
import math
from collections.abc import Callable
from functools import partial

from besgate.engine.link import EngineProcess
from besgate.hookspecs import Identity
from besgate.model import Outcome
from besgate.registry import Hooks
from besgate.service.access.callers import Audit
from besgate.service.access.tokens import holder_of
from besgate.store import Removal, Store, is_barred

_LOOK_SECONDS = 2  # the command works on the store alone, and cannot wake us


class Removals:
    def __init__(
        self,
        store: Store,
        hooks: Hooks,
        audit: Audit,
        engine: EngineProcess,
        names_of: Callable[[Identity], tuple[str, str]],
    ) -> None:
        """`names_of` gives an identity's owner and default account, by the site's map."""
        self._store, self._hooks, self._audit = store, hooks, audit
        self._engine, self._names_of = engine, names_of

    async def run(self) -> None:
        while True:
            for removal in self._store.users.removals():
                await self._carry_out(removal)
            await asyncio.sleep(_LOOK_SECONDS)

    async def _carry_out(self, removal: Removal) -> None:
        """Each step can be repeated, and the last notes that all are done."""
        store, name, names = self._store, removal.name, {removal.name}
        # Nothing of theirs is newer while they are barred, whatever the clock has done.
        is_out = name in store.users.bars() and not removal.has_new_uid
        until = math.inf if is_out else removal.at
        holders = [holder_of(t) for t in store.tokens.of(None) if t.created_at <= until]
        # The map may join this identity with the person's others.
        own = (each for each in (Identity(name), *holders) if each.name == name)
        for owner in {self._names_of(each)[0] for each in own if not removal.has_new_uid} - names:
            await asyncio.to_thread(store.users.set_barred, owner, True)
            self._audit.record("bar", name=owner)
            names.add(owner)
        is_theirs = partial(is_barred, names)
        if not removal.has_new_uid:
            ids = await asyncio.to_thread(store.users.unfinished_jobs, names, until)
            if ids:
                await asyncio.to_thread(store.jobs.request_stop, ids, Outcome.CANCELLED)
                self._audit.record("cancel", jobs=ids, reason=f"{name} is offboarded")
                self._engine.wake()
        await self._hooks.remove_user(is_theirs)
        for holder in holders:
            if any(map(is_theirs, (holder.name, *self._names_of(holder)))):
                await asyncio.to_thread(store.tokens.remove, holder.token.id)
                self._audit.record("revoke token", revoked=holder.token.id)
        if removal.has_new_uid:
            self._audit.record("new uid", account=name)
            # It has jobs in memory under their old names. No other starts until we next await.
            self._engine.kill()
        store.users.finish(removal)
