"""Whether a client is on the cluster itself, where its directory and environment suit a job."""

import socket
from fnmatch import fnmatchcase

from besgate.config import Config
from besgate.model import NotAuthorized
from besgate.model.access import Shell
from besgate.model.machine import boot_id
from besgate.service.access.callers import Caller
from besgate.service.admission.backends import Inventories
from besgate.service.admission.placement import Admission


class Locality:
    def __init__(self, config: Config, admission: Admission, inventories: Inventories) -> None:
        self._config, self._admission, self._inventories = config, admission, inventories
        self._sharing = [
            name for name, backend in admission.backends.items() if backend.target.shares_files
        ]

    def is_on_cluster(
        self, caller: Caller, shell: Shell, user: str | None, backend: str | None
    ) -> bool:
        """For a job with this `user` and `backend`."""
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
        inventories = filter(None, map(self._inventories, self._sharing))
        return any(_is_same_host(host, n.name.lower()) for each in inventories for n in each.nodes)


def _is_same_host(one: str, other: str) -> bool:
    """Either may be without its domain."""
    return one in (other, other.partition(".")[0]) or other == one.partition(".")[0]
