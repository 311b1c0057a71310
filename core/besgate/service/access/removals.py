"""Ending all that a person has: after `besgate user offboard`, or when an account has a new uid."""

import asyncio
import math
from functools import partial
from typing import TYPE_CHECKING

from besgate.hookspecs import Identity
from besgate.model import Outcome
from besgate.service.access.authorize import holder_of
from besgate.store import Removal, is_barred

if TYPE_CHECKING:
    from besgate.service.service import Service

_LOOK_SECONDS = 2  # the command works on the store alone, and cannot wake us


async def carry_out_removals(service: "Service") -> None:
    while True:
        for removal in service.store.users.removals():
            await _carry_out(service, removal)
        await asyncio.sleep(_LOOK_SECONDS)


async def _carry_out(service: "Service", removal: Removal) -> None:
    """Each step can be repeated, and the last notes that all are done."""
    store, audit, name, names = service.store, service.audit, removal.name, {removal.name}
    # Nothing of theirs is newer while they are barred, whatever the clock has done.
    is_out = name in store.users.bars() and not removal.has_new_uid
    until = math.inf if is_out else removal.at
    holders = [holder_of(t) for t in store.tokens.of(None) if t.created_at <= until]
    # The map may join this identity with the person's others.
    own = (each for each in (Identity(name), *holders) if each.name == name)
    owners = {service.authorizer.map(each)[0].name for each in own if not removal.has_new_uid}
    for owner in owners - names:
        await asyncio.to_thread(store.users.set_barred, owner, True)
        audit.record("bar", name=owner)
        names.add(owner)
    is_theirs = partial(is_barred, names)
    if not removal.has_new_uid:
        ids = await asyncio.to_thread(store.users.unfinished_jobs, names, until)
        if ids:
            await asyncio.to_thread(store.jobs.request_stop, ids, Outcome.CANCELLED)
            audit.record("cancel", jobs=ids, reason=f"{name} is offboarded")
            service.engine.wake()
    await service.hooks.remove_user(is_theirs)
    for holder in holders:
        caller, grant = service.authorizer.map(holder)
        if any(map(is_theirs, (holder.name, caller.name, *grant.accounts[:1]))):
            await asyncio.to_thread(store.tokens.remove, holder.token.id)
            audit.record("revoke token", revoked=holder.token.id)
    if removal.has_new_uid:
        audit.record("new uid", account=name)
        # It has jobs in memory under their old names. No other starts until we next await.
        service.engine.kill()
    store.users.finish(removal)
