"""The cluster as one caller finds it: their queues, and whether their shell is on it."""

import os
import pwd
import socket
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

import attrs

from besgate.config import Config
from besgate.model import Node, NotAuthorized, Queue
from besgate.model.access import Shell, boot_id
from besgate.process.launcher import group_name
from besgate.process.login import Login
from besgate.service.access.callers import Caller
from besgate.service.submit.admission import Admission
from besgate.store import Store


class Cluster:
    def __init__(self, config: Config, store: Store, admission: Admission) -> None:
        self._config, self._cache, self._admission = config, store.backends, admission
        self._sharing = [n for n, each in admission.backends.items() if each.shares_files]
        self._backends = {name: config.open_backend(name) for name in config.backends}

    def nodes(self, backends: Iterable[str] | None = None) -> list[Node]:
        names = self._backends if backends is None else backends
        return [n for each in map(self._cache.inventory, names) if each for n in each.nodes]

    def queues(self, caller: Caller, user: str | None) -> list[Queue]:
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

    def has_shell(
        self, caller: Caller, shell: Shell, user: str | None, backend: str | None
    ) -> bool:
        """Whether the shell is on the cluster itself, for a job with this `user` and `backend`."""
        try:
            account = caller.login(user).user
        except NotAuthorized:  # which a submission will say
            return False
        backends = [backend] if backend else self._config.routed_backends
        return (
            account == shell.account
            and any(name in self._sharing for name in backends)
            and self._is_our_machine(shell)
            and not self._admission.confinement(caller.submitter, account)
        )

    def _is_our_machine(self, shell: Shell) -> bool:
        if shell.via == "personal":  # which may run on another login node
            return True
        # Ports and sockets can be forwarded, containers share a boot id, and names are not unique.
        host, own = shell.host.lower(), socket.gethostname().lower()
        if shell.boot_id == boot_id() and (host == own or shell.via == "socket"):
            return True
        if host == own or host.partition(".")[0] == "localhost":
            return False
        if any(fnmatchcase(host, pattern.lower()) for pattern in self._config.server.login_nodes):
            return True
        return any(_is_same_host(host, node.name.lower()) for node in self.nodes(self._sharing))


def _groups(login: Login) -> list[str]:
    try:
        ids = os.getgrouplist(login.user, pwd.getpwnam(login.user).pw_gid)
    except KeyError:
        ids = []
    return list(dict.fromkeys((login.group, *map(group_name, ids))))


def _is_same_host(one: str, other: str) -> bool:
    """Either may be without its domain."""
    return one in (other, other.partition(".")[0]) or other == one.partition(".")[0]
