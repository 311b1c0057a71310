"""The queues as one caller may use them, from what the engine last read."""

import grp
import os
import pwd
from collections.abc import Iterator

import attrs

from besgate.config import Config
from besgate.model import Queue
from besgate.process.login import Login
from besgate.service.access.callers import Caller
from besgate.store import Store


class Queues:
    def __init__(self, config: Config, store: Store) -> None:
        self._cache = store.backends
        self._backends = {name: config.open_backend(name) for name in config.backends}

    def of(self, caller: Caller, user: str | None) -> list[Queue]:
        """It asks the name service for the account's groups, so keep it off the event loop."""
        login = caller.login(user) if user or caller.accounts else None
        groups = _groups(login) if login else []
        return [queue for name in self._backends for queue in self._on(name, login, groups)]

    def _on(self, name: str, login: Login | None, groups: list[str]) -> Iterator[Queue]:
        backend, rules = self._backends[name], self._cache.access_rules(name)
        known = backend.allowances(rules, login.user, groups) if login and rules else {}
        inventory, default = self._cache.inventory(name), backend.settings.default_queue
        for queue in inventory.queues if inventory else ():
            yield attrs.evolve(
                queue,
                default=queue.name == default if default else queue.default,
                allowed=bool(known[queue.name]) if queue.name in known else None,
                allowances=tuple(known.get(queue.name, ())),
            )


def _groups(login: Login) -> list[str]:
    try:
        ids = os.getgrouplist(login.user, pwd.getpwnam(login.user).pw_gid)
    except KeyError:
        ids = []
    return list(dict.fromkeys((login.group, *map(_group_name, ids))))


def _group_name(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)
